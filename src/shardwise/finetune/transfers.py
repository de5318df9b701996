"""Copy small tensors to the GPU without waiting for queued GPU work."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Start copying `tensor` to `device`. Torch keeps the pinned copy alive until that is done."""
    if device.type != "cuda":
        return tensor
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
