"""Forward passes on a few tokens, which find out how a model can be fed."""

import inspect
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.finetune.data.batches import Batch, Segment
from shardwise.finetune.objective import run_model
from shardwise.parallel.structure import blocks_of, unwrap
from shardwise.streaming.module_state import ModuleState
from shardwise.streaming.recompute import unsliced_blocks

# Of the change that new tokens make to their own logits; less is put down to rounding.
_LEAST_LEAK = 1e-4
# Another length may run other kernels, which round differently, so it is allowed much more.
_LENGTH_LEAK, _ROUNDING_ULPS = 0.1, 16


@torch.no_grad()
def require_causal(model: nn.Module, device: torch.device) -> None:
    """Refuse a model that needs more than text, or that sees its own targets, as BERT does."""
    inner: Any = unwrap(model)
    refusal = f"--model: this {inner.config.model_type} is not a causal language model, because"

    def logits(*after: int) -> Any:
        tokens = torch.tensor([[3, 4, 5, *after]], device=device)
        return model(input_ids=tokens, use_cache=False).logits[0]

    try:
        alone = logits()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{refusal} it cannot run on text alone: {error}") from None
    says_so = any(getattr(module, "is_causal", False) is True for module in inner.modules())
    # A mixture of experts rounds by which tokens share an expert, so it could fail the trial.
    if says_so and getattr(inner.config.get_text_config(), "is_causal", True):
        return
    first, second = logits(6, 7, 8), logits(9, 10, 11)
    own_change = (first - second)[-3:].abs().max()
    sees_tokens = (first - second)[-6:-3].abs().max() > _LEAST_LEAK * own_change
    # ProphetNet sees only how many tokens follow, and so would learn from its padding.
    rounding = _ROUNDING_ULPS * torch.finfo(inner.dtype).eps * alone.abs().max()
    sees_length = (first[-6:-3] - alone[-3:]).abs().max() > _LENGTH_LEAK * own_change + rounding
    if sees_tokens or sees_length:
        raise ValueError(f"{refusal} its predictions depend on later tokens")


@torch.no_grad()
def isolates_examples(model: nn.Module, device: torch.device) -> bool:
    """Test whether restarting `position_ids` at 0 makes an example run as it would alone."""
    if "position_ids" not in inspect.signature(unwrap(model).forward).parameters:
        return False

    def last_logits(before: list[int], positions: list[int] | None) -> Tensor:
        inputs = {"input_ids": torch.tensor([[*before, 7, 8, 9]], device=device)}
        if positions:
            inputs["position_ids"] = torch.tensor([positions], device=device)
        logits: Tensor = model(**inputs, use_cache=False).logits
        return logits[:, -3:]

    restarted = [0, 1, 2, 0, 1, 2]
    pairs = (
        (last_logits([1, 2, 3], restarted), last_logits([4, 5, 6], restarted)),
        # RoBERTa and its kin count from after the padding token's id, and not from 0.
        (last_logits([], [0, 1, 2]), last_logits([], None)),
    )
    return all(torch.allclose(*pair, rtol=1e-6, atol=1e-6) for pair in pairs)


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
