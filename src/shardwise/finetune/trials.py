"""Find out whether a model keeps packed examples apart."""

import inspect

import torch
from torch import nn

from shardwise.parallel.structure import unwrap


@torch.no_grad()
def isolates_examples(model: nn.Module, device: torch.device) -> bool:
    """Test whether restarting `position_ids` at 0 stops attention to the earlier tokens."""
    if "position_ids" not in inspect.signature(unwrap(model).forward).parameters:
        return False
    positions = torch.tensor([[0, 1, 2, 0, 1, 2]], device=device)
    first, second = (
        model(
            input_ids=torch.tensor([[*before, 7, 8, 9]], device=device),
            position_ids=positions,
            use_cache=False,
        ).logits
        for before in ((1, 2, 3), (4, 5, 6))
    )
    return torch.allclose(first[:, 3:], second[:, 3:], rtol=1e-6, atol=1e-6)
