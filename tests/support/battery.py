"""The optimizers and placements that the contract is tested on."""

import random
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import NamedTuple

import pytest
import torch

import shardwise as sw
from support.lion import Lion
from support.training import SWAP, around_adamw, assert_close, run, sam


class Entry(NamedTuple):
    optimizer_class: Callable
    precision: str = "exact"
    tolerance: float = 1e-5  # between world sizes and stages
    refuses: Collection[str] = ()
    is_sampled: bool = True  # if False, it shares its code with one that is, and needs --exhaustive

    def keywords(self, tiers="device"):
        storage = sw.Storage(**TIERS[tiers], precision=self.precision)
        clipping = {} if "clipping" in self.refuses else {"max_grad_norm": 0.5}
        return {"optimizer_class": self.optimizer_class, "storage": storage, **clipping}


def wrapper(kind, is_sampled=False, **options):
    return Entry(partial(around_adamw, kind, options), refuses={"backward"}, is_sampled=is_sampled)


# A new optimizer is one more line here.
OPTIMIZERS = {
    "adamw": Entry(sw.AdamW),
    "compact adamw": Entry(sw.AdamW, "compact", 1e-2),
    # The checkpoints below fall in the middle of windows, and before and after selections.
    "zenflow": Entry(partial(sw.ZenFlow, update_interval=3, select_interval=5)),
    # And before and after new projections.
    "apollo": Entry(partial(sw.Apollo, rank=8, update_proj_gap=3, rounding="remainder")),
    "apollo mini": Entry(partial(sw.ApolloMini, update_proj_gap=3)),
    "galore": Entry(partial(sw.GaLore, rank=4, update_proj_gap=3)),
    # A slope is the difference of two fp32 losses, and so has fewer digits.
    "zeroflow": Entry(
        partial(sw.ZeroFlow, method="zo_adam", q=2, zo_eps=1e-2, gradient_sparsity=0.1),
        tolerance=1e-3,
        refuses={"clipping", "backward", "offload_grads"},
    ),
    "sam": Entry(partial(sam, adaptive=True, rho=0.5), refuses={"backward"}),
    # The iteration in bf16 amplifies a gradient's rounding.
    "muon": Entry(sw.Muon, tolerance=2e-3),
    "compact muon": Entry(sw.Muon, "compact", 3e-2),
    "gsam": wrapper(sw.GSAM, rho=0.5),
    # The checkpoints fall between SAM's steps.
    "looksam": wrapper(sw.LookSAM, is_sampled=True, rho=0.5, k=3),
    "cflat": wrapper(sw.CFlat, rho=0.5),
    "gam": wrapper(sw.GAM, rho=0.5),
    "pcgrad": wrapper(sw.PCGrad),
    "gradvac": wrapper(sw.GradVac, S_T=0.9, beta=0.2),
    "cagrad": wrapper(sw.CAGrad, is_sampled=True, calpha=0.5),
    # A sign flips now and then when a gradient is rounded differently.
    "lion": Entry(partial(sw.Lion, weight_decay=0.1), tolerance=2e-3),
    # It has scalar state besides its step.
    "elementwise": Entry(partial(sw.Elementwise, torch.optim.NAdam, weight_decay=0.1)),
    "compact lion": Entry(Lion, "compact", 3e-2),
}
TIERS = {
    "device": {},
    "cpu": {"tier": "cpu"},
    "disk": {"tier": "disk", "path": SWAP},
    "all": {"tier": "disk", "path": SWAP, "device_budget": "60KB", "host_budget": "200KB"},
}
STAGES = [0, 1, 2, 3]


def sampled(cases, one_in):
    """Every optimizer with every case. Unless `--exhaustive`, the optimizers take turns."""
    return [
        pytest.param(
            name,
            *case,
            marks=[]
            if entry.is_sampled and (row + column) % one_in == 0
            else [pytest.mark.exhaustive],
        )
        for row, (name, entry) in enumerate(OPTIMIZERS.items())
        for column, case in enumerate(cases)
    ]


def without_losses(result):
    return {key: value for key, value in result.items() if key != "losses"}


def ten_steps(optimizer, stage, **placement):
    keywords = OPTIMIZERS[optimizer].keywords() | placement
    return run(steps=10, micro_batches=2, stage=stage, **keywords)


def assert_follow_one_plain_process(results, optimizer):
    """`results` are what `ten_steps` gave on each rank."""
    expected, tolerance = one_plain_process(optimizer), OPTIMIZERS[optimizer].tolerance
    assert_close(without_losses(results[0]), without_losses(expected), tolerance)
    losses = torch.tensor([result["losses"] for result in results]).mean(dim=0)
    assert losses.tolist() == pytest.approx(expected["losses"], rel=tolerance)
    assert all(result.keys() == {"losses"} for result in results[1:])


@cache
def one_plain_process(optimizer):
    return ten_steps(optimizer, None)


def placements(optimizer, size, stage):
    """The whole product would take an hour. At each stage, every tier meets every overlap mode at
    some world size, and the other choices are drawn."""
    overlap = [None, "forward", "backward"][(size + stage) % 3]
    draw = random.Random(f"{optimizer} {size} {stage}")
    homes = draw.sample(["device", "device", "cpu", "disk"], 4) if stage >= 2 else ["device"] * 4
    offloads = draw.sample([False, False, True, True], 4)
    refuses = OPTIMIZERS[optimizer].refuses
    offloads = [False] * 4 if "offload_grads" in refuses else offloads
    return "forward" if overlap in refuses else overlap, list(
        zip(TIERS, homes, offloads, strict=True)
    )
