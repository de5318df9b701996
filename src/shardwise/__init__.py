"""PyTorch optimizers for models that do not fit their GPUs."""
