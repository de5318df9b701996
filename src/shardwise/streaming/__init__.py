"""Block streaming: how a model's forward and backward run when their activations do not fit."""
