"""DeepSpeed's native and universal checkpoints."""
