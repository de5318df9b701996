"""Learn a second task without forgetting the first, and compare ways of doing so.

Each task is to sort points into 10 classes, which a random linear map of its own defines. A small
network learns the first from 4,000 points, and then the second, with only 200 of those left.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import shardwise as sw

Data = tuple[Tensor, Tensor]
FEATURES, CLASSES, POINTS, KEPT, BATCH = 16, 10, 4000, 200, 64
# By name, the wrapper, and whether it sees the kept points of the first task.
METHODS: dict[str, tuple[Callable[..., torch.optim.Optimizer] | None, bool]] = {
    "AdamW": (None, False),
    "CFlat": (sw.CFlat, False),
    "AdamW, replay": (None, True),
    "CFlat, replay": (sw.CFlat, True),
    "PCGrad, replay": (sw.PCGrad, True),
    "GradVac, replay": (sw.GradVac, True),
    "CAGrad, replay": (partial(sw.CAGrad, calpha=0.5), True),
}


def make_task() -> tuple[Data, Data]:
    """Points to train on, and points to test on."""
    centre, points = torch.randn(FEATURES), torch.randn(2 * POINTS, FEATURES)
    labels = (points @ torch.randn(FEATURES, CLASSES)).argmax(dim=1)
    train, test = zip((points + centre).split(POINTS), labels.split(POINTS), strict=True)
    return train, test


def backward(model: nn.Module, *batches: Data) -> None:
    for points, labels in batches:
        F.cross_entropy(model(points), labels).backward()


def train(
    model: nn.Module,
    tasks: list[Data],
    steps: int,
    wrapper: Callable[..., torch.optim.Optimizer] | None = None,
) -> None:
    optimizer: torch.optim.Optimizer = sw.AdamW(model.parameters(), lr=3e-3)
    if wrapper:
        optimizer = wrapper(optimizer, model=model)
    draw = torch.Generator().manual_seed(0)
    for _ in range(steps):
        chosen = [torch.randint(len(labels), (BATCH,), generator=draw) for _, labels in tasks]
        batches = [(x[rows], y[rows]) for (x, y), rows in zip(tasks, chosen, strict=True)]
        if isinstance(optimizer, sw.PCGrad | sw.GradVac | sw.CAGrad):
            optimizer.step([partial(backward, model, batch) for batch in batches])
        else:
            optimizer.step(partial(backward, model, *batches))
        optimizer.zero_grad()


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    return 100 * (model(data[0]).argmax(dim=1) == data[1]).float().mean().item()


def compare(seed: int, steps: int) -> dict[str, list[float]]:
    """By method, the accuracy on each task's test points."""
    torch.manual_seed(seed)
    (first, first_test), (second, second_test) = make_task(), make_task()
    start = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    train(start, [first], steps)
    kept, models = (first[0][:KEPT], first[1][:KEPT]), {"Before the second task": start}
    for name, (wrapper, replays) in METHODS.items():
        models[name] = copy.deepcopy(start)
        train(models[name], [kept, second] if replays else [second], steps, wrapper)
    tests = first_test, second_test
    return {name: [accuracy(model, test) for test in tests] for name, model in models.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300, help="for each task")
    arguments = parser.parse_args()
    runs = [compare(seed, arguments.steps) for seed in range(arguments.seeds)]
    print(f"{'Accuracy, % (range)':24}{'First task':22}Second task")
    for method in runs[0]:
        tasks = zip(*(run[method] for run in runs), strict=True)
        cells = (f"{statistics.mean(t):.1f} ({min(t):.1f} to {max(t):.1f})" for t in tasks)
        print(f"{method:24}" + "".join(f"{cell:22}" for cell in cells).rstrip())
