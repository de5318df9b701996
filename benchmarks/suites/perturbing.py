"""What ZeroFlow, SAM and the other wrappers cost beyond the passes that they must make."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

import shardwise as sw
from benchmarks.isolation import run_isolated
from benchmarks.llama import JOBS
from benchmarks.options import Options
from benchmarks.outcome import skipped
from benchmarks.report import Result, Table, progress
from benchmarks.rows.training_step import ADAMW, forward
from benchmarks.turns import COLUMNS, Step, time_in_turns
from shardwise.kernels.products import multiplies_bfloat16
from shardwise.optim.wrapper import SeveralLossesWrapper

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
#: For each step of a timed turn, its passes.
WRAPPER_PASSES = {
    **dict.fromkeys(("SAM", "GSAM", "PCGrad", "GradVac", "CAGrad"), (2,)),
    **dict.fromkeys(("CFlat", "GAM"), (4,)),
    "LookSAM": (2, 1, 1, 1, 1),
}


class Idle(nn.Module):
    """A block of 4M bf16 weights that computes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2000, 2000, device=DEVICE).bfloat16())

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss + self.weight[0, 0]


def zeroflow_alone(size: str) -> tuple[Step, Step]:
    model = nn.Sequential(*(Idle() for _ in range(1 if size == "tiny" else 25)))
    optimizer = sw.ZeroFlow(model.parameters(), 1e-6, model=model)

    @torch.no_grad()
    def in_place() -> None:
        """Ahead, behind and back again. Its update would be a fourth draw, and is left out."""
        for factor in (1e-3, -2e-3, 1e-3):
            torch.manual_seed(0)
            for param in model.parameters():
                param.add_(torch.randn_like(param), alpha=factor)

    return partial(optimizer.step, partial(model, torch.zeros((), device=DEVICE))), in_place


def llama(size: str) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    """In fp32 where bf16 is emulated, and so slow as to hide any overhead."""
    model = JOBS[size].build_model(DEVICE)
    model = model if multiplies_bfloat16(DEVICE) else model.float()
    return model, partial(forward, model, JOBS[size].build_tokens(DEVICE))


def zeroflow(size: str) -> tuple[Step, Step]:
    model, loss = llama(size)
    optimizer = sw.ZeroFlow(model.parameters(), 1e-6, model=model)
    return partial(optimizer.step, loss), torch.no_grad()(loss)


def wrapper(name: str, size: str) -> tuple[Step, Step]:
    """Against as many passes and steps of AdamW. LookSAM is timed over its cycle of five steps."""
    model, loss = llama(size)
    base = sw.AdamW(model.parameters(), **ADAMW, max_grad_norm=1.0, model=model)
    optimizer = getattr(sw, name)(base, model=model)

    def closure() -> None:
        loss().backward()

    def wrapped() -> None:
        for passes in WRAPPER_PASSES[name]:
            is_several = isinstance(optimizer, SeveralLossesWrapper)
            optimizer.step([closure] * passes if is_several else closure)

    def bare() -> None:
        for passes in WRAPPER_PASSES[name]:
            for _ in range(passes):
                base.zero_grad()
                closure()
            base.step()

    return wrapped, bare


ROWS: dict[str, Callable[[str], tuple[Step, Step]]] = {
    "shardwise-zeroflow-alone": zeroflow_alone,
    "shardwise-zeroflow-step": zeroflow,
    **{f"shardwise-wrapper-{name.lower()}": partial(wrapper, name) for name in WRAPPER_PASSES},
}


def run(options: Options) -> Iterator[Table]:
    rows = {}
    for name in options.select(ROWS):
        progress(f"perturbing {name} ...")
        missing = skipped(("transformers",))
        rows[name] = missing or run_isolated(options, measure, name, options.size, options.steps)
        yield Table("perturbing", f"ZeroFlow, wrappers: the {options.size} Llama.", COLUMNS, rows)


def measure(name: str, size: str, rounds: int) -> Result:
    return time_in_turns(*ROWS[name](size), rounds)
