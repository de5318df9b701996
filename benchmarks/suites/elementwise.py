"""What `Elementwise` costs on fp32 weights, beside the torch optimizer that it runs."""

from collections.abc import Iterator

import torch

import shardwise as sw
from benchmarks.isolation import run_isolated
from benchmarks.options import Options
from benchmarks.report import Result, Table, progress
from benchmarks.turns import COLUMNS, Step, time_in_turns

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROWS = {
    "shardwise-elementwise-sgd": (torch.optim.SGD, {}),
    "shardwise-elementwise-momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "shardwise-elementwise-nadam": (torch.optim.NAdam, {}),
    "shardwise-elementwise-rmsprop": (torch.optim.RMSprop, {}),
    "shardwise-elementwise-adam-vectors": (torch.optim.Adam, {}),
}


def weights(name: str, size: str) -> list[torch.Tensor]:
    """Those of a transformer's blocks, or only small vectors, with gradients."""
    width, blocks = (64, 1) if size == "tiny" else (1024, 4)
    shapes = [(width, width)] * 4 + [(3 * width, width)] * 3 + [(width,)] * 2
    if name.endswith("vectors"):
        shapes = [(768,)] * 75
    params = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes * blocks]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def steps(name: str, size: str) -> tuple[Step, Step]:
    kind, options = ROWS[name]
    ours = sw.Elementwise(kind, weights(name, size), **options)
    return ours.step, kind(weights(name, size), **options).step


def run(options: Options) -> Iterator[Table]:
    rows = {}
    for name in options.select(ROWS):
        progress(f"elementwise {name} ...")
        rows[name] = run_isolated(options, measure, name, options.size, options.steps)
        yield Table("elementwise", "Elementwise, beside the optimizer it runs.", COLUMNS, rows)


def measure(name: str, size: str, rounds: int) -> Result:
    return time_in_turns(*steps(name, size), rounds)
