"""Measures an optimizer's state and its step's scratch, by building it on a meta model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

import shardwise as sw
from shardwise.optim.base import Optimizer
from shardwise.optim.low_rank import LEFT, RIGHT
from shardwise.optim.wrapper import Wrapper, unwrap_optimizer
from shardwise.plan.matrices import MatrixWork
from shardwise.plan.optimizers import build_named
from shardwise.plan.request import Precision, Request
from shardwise.schedule.rule import Needs
from shardwise.schedule.state.slices import UPDATE_NUMEL, chunk_bytes
from shardwise.schedule.state.spec import fields_of, row_width
from shardwise.storage.arena import PAGE, aligned

_FLOAT32, _FLOAT64 = 4, 8
# ZenFlow scores columns in fp64, so many values at a time.
_SCORED_AT_ONCE = 1 << 22
# An allowance: the master, the gradient, and what the update and the encoding add.
_UPDATE_TEMPORARIES = 6


class Stream(NamedTuple):
    """State that has a ring of its own."""

    nbytes: int  # with the part that stays on the device, for which the ring has room too
    page_padding: int  # on a disk, where each tensor of it is staged in whole pages


class StateBytes(NamedTuple):
    stored: int  # on whichever tier is chosen
    resident: int  # always beside the parameters
    with_gradients: int  # there too, unless gradients are offloaded
    moved_share: float  # of what is stored: read, and written back, by an average update
    copy_shares: tuple[float, float]  # of it: read, and written, between a wrapper's passes
    passes: float  # over the batch, in an average step
    streams: tuple[Stream, ...]

    # What a step takes beside the parameters, and frees again.
    projections: int  # of all the gradients, which wait together for the norm
    scratch: int  # for one parameter at a time
    reads_whole_gradients: bool  # so an offloaded one comes back in one piece
    matrices: MatrixWork

    @property
    def total(self) -> int:
        return self.stored + self.resident + self.with_gradients


def measure_state(meta_model: nn.Module, request: Request, precision: Precision) -> StateBytes:
    storage = sw.Storage("cpu", precision=precision.value)
    try:
        usual, offloading = (
            build_named(
                request.optimizer,
                request.optimizer_args,
                meta_model,
                storage=storage,
                offload_grads=on,
            )
            for on in (False, request.algorithm.traits.uses_gradients)
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"--optimizer {request.optimizer}: {error}") from error
    memory, resident = usual.memory(), offloading.memory()["device"]
    params = [param for group in usual.param_groups for param in group["params"]]
    declared = zip(params, unwrap_optimizer(usual).step_runner.needs(), strict=True)
    pairs = [(param, needs) for param, needs in declared if param.requires_grad]
    streams = [_stream([n for pair in pairs for n in _field_bytes(*pair, precision)])]
    copy_share, copies = sum(param.nbytes for param, _ in pairs) / max(memory["cpu"], 1), 0
    read, written = request.algorithm.copy_transfers(usual)
    if isinstance(usual, Wrapper):
        copies = usual.moves_weights + usual.kept_gradients + len(usual.lasting_vectors)
        streams.append(_stream([param.nbytes for param, _ in pairs] * copies))
    return StateBytes(
        stored=memory["cpu"],
        resident=resident,
        with_gradients=memory["device"] - resident,
        moved_share=request.algorithm.moved_share(usual.defaults) * (1 - copies * copy_share),
        copy_shares=(read * copy_share, written * copy_share),
        passes=request.algorithm.passes(usual),
        streams=tuple(streams),
        projections=sum(_projection(needs) for _, needs in pairs),
        matrices=MatrixWork(
            tuple(needs.matrix_shape for _, needs in pairs if needs.matrix_shape),
            usual.defaults.get("ns_steps", 0),
            precision is Precision.COMPACT,
        ),
        scratch=max(_update_temporaries(usual, pairs), *(_scratch(*p, precision) for p in pairs)),
        reads_whole_gradients=any(
            needs.hot_columns or _low_rank_shape(needs) for _, needs in pairs
        ),
    )


def _update_temporaries(optimizer: Optimizer, pairs: Sequence[tuple[Tensor, Needs]]) -> int:
    """What a rule in plain torch takes for one slice, where a fused kernel takes nothing."""
    if not unwrap_optimizer(optimizer).step_runner.rule.is_plain_torch:
        return 0
    largest = max(param.numel() for param, _ in pairs)
    return _UPDATE_TEMPORARIES * _FLOAT32 * min(largest, UPDATE_NUMEL["cuda"])


def _field_bytes(param: Tensor, needs: Needs, precision: Precision) -> Iterator[int]:
    for field in fields_of(needs, param.shape, param.dtype, precision.value).values():
        yield field.of.numel() // row_width(field.of) * field.columns * field.dtype.itemsize


def _stream(sizes: Sequence[int]) -> Stream:
    return Stream(sum(sizes), sum(aligned(size + PAGE, PAGE) - size for size in sizes))


def _low_rank_shape(needs: Needs) -> torch.Size | None:
    return next(
        (state.low_rank_shape for state in needs.state.values() if state.low_rank_shape), None
    )


def _new_bases(needs: Needs) -> int:
    """The values of the singular vectors that are found while the old ones are still kept."""
    return sum(needs.aux_state[side].numel() for side in (LEFT, RIGHT) if side in needs.aux_state)


def _projection(needs: Needs) -> int:
    shape = _low_rank_shape(needs)
    return _FLOAT32 * (shape.numel() + _new_bases(needs)) if shape else 0


def _scratch(param: Tensor, needs: Needs, precision: Precision) -> int:
    if _low_rank_shape(needs):
        # The SVD works on an fp32 copy of one matrix.
        return _FLOAT32 * param.shape[-2:].numel() if _new_bases(needs) else 0
    if 0 < needs.hot_columns < row_width(param.shape):
        return _FLOAT64 * min(param.numel(), _SCORED_AT_ONCE)
    if needs.state and not needs.keeps_master_extra and param.itemsize < _FLOAT32:
        # AdamW is lent fp32 masters for the values of one task.
        share = chunk_bytes("cpu") / sum(_field_bytes(param, needs, precision))
        return round(_FLOAT32 * param.numel() * min(share, 1))
    return 0
