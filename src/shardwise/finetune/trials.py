"""Forward passes on a few tokens, which find out how a model can be fed."""

import inspect
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwise.finetune.data.batches import Batch, Segment
from shardwise.finetune.objective import run_model
from shardwise.parallel.structure import blocks_of, unwrap
from shardwise.streaming.module_state import ModuleState
from shardwise.streaming.recompute import unsliced_blocks

# Of the change that new tokens make to their own logits; less is put down to rounding.
_LEAST_LEAK = 1e-4


@torch.no_grad()
def require_causal(model: nn.Module, device: torch.device) -> None:
    """Refuse a model that sees later tokens, as BERT does: it would learn to copy its targets."""
    inner: Any = unwrap(model)
    says_so = any(getattr(module, "is_causal", False) is True for module in inner.modules())
    # A mixture of experts rounds by which tokens share an expert, so it could fail the trial.
    if says_so and getattr(inner.config.get_text_config(), "is_causal", True):
        return
    first, second = (
        model(input_ids=torch.tensor([[3, 4, 5, *after]], device=device), use_cache=False).logits
        for after in ((6, 7, 8), (9, 10, 11))
    )
    change = (first - second)[0].abs().amax(dim=-1)
    if change[-6:-3].max() > _LEAST_LEAK * change[-3:].max():
        raise ValueError(
            f"--model: this {inner.config.model_type} is not a causal language model, because its "
            "predictions depend on later tokens"
        )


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


@torch.no_grad()
def runs_in_micro_batches(
    model: nn.Module, micro_batch_size: int, device: torch.device, *, packed: bool
) -> bool:
    """Test whether `recompute` can slice every block, before a whole batch runs out of memory."""
    rows = micro_batch_size + 1
    # A tensor whose first dimension is the length must not seem to have a row for each sequence.
    segment = Segment(np.arange(6 if rows in (4, 8) else 5, dtype=np.int32))
    batch = Batch.collate([[segment, segment] if packed else [segment]] * rows)
    model.train()
    state = ModuleState([each for block in blocks_of(unwrap(model)) for each in block.modules()])
    with state.restored(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "shardwise.recompute")
        run_model(model, batch, device)
    model.eval()
    return not unsliced_blocks(model)
