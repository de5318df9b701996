"""How a model is spread over processes: layouts, collectives and PyTorch's engines."""
