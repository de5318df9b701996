"""The planner's device memory for large models, against a trace of the real step on fake tensors.

A row takes the placement that the planner recommends, and runs one forward and backward as
`finetune` does. It needs a `cuda` device, which may be the simulated one, but none of its memory.
"""

import gc
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmarks.isolation import run_isolated
from benchmarks.llama import JOBS, Job
from benchmarks.options import Options
from benchmarks.outcome import skipped
from benchmarks.report import Column, Result, Table, progress

GIB = 2**30
GPU_BYTES, HOST_BYTES = 24 * GIB, 100 * GIB
LONG = replace(JOBS["8b"], batch=1, sequence=131_072)
# A job, and the flags that the planner is given beside compact state and checkpointing.
TRACES: dict[str, tuple[Job, dict[str, str]]] = {
    "two-blocks": (
        replace(JOBS["8b"], layers=2, vocabulary=8000, batch=1, sequence=16_384),
        {"params": "cpu"},
    ),
    "8b-1x131072": (LONG, {"params": "cpu"}),
    "8b-1x131072-resident": (LONG, {}),
    "8b-16x4096": (replace(JOBS["8b"], batch=16, sequence=4096), {"params": "cpu"}),
    "3b-on-device": (JOBS["3b"], {"params": "device", "tier": "cpu"}),
}
ROWS = [f"shardwise-trace-{name}" for name in TRACES]
COLUMNS = [
    Column("planned", "Planned, GiB", unit=GIB),
    Column("traced", "Traced", unit=GIB),
    Column("with_workspace", "With attention's workspace", unit=GIB),
    Column("error", "Error", "+.1%"),
    Column("ring", "Ring, in neither", unit=GIB),
    Column("pinned", "Pinned on the host", unit=GIB),
]


def run(options: Options) -> Iterator[Table]:
    missing = skipped(("transformers",), needs_gpu=True)
    caption = "Planned and traced device peaks of forward and backward, on fake tensors."
    rows: dict[str, Result] = {}
    for row in options.select(ROWS):
        progress(f"{row} ...")
        rows[row] = missing or run_isolated(options, trace, row.removeprefix("shardwise-trace-"))
        yield Table("planner/traced", caption, COLUMNS, rows)


def trace(name: str) -> Result:
    from shardwise.plan.tiers import ring_bytes

    job, flags = TRACES[name]
    work, plan = recommended(job, flags)
    # The optimizer is not traced, so neither is the ring through which its state is streamed.
    ring = ring_bytes(work, plan.placement)
    live = trace_step(job, plan.placement)
    return {
        "planned": plan.memory.gpu - ring,
        "traced": live.peak,
        "with_workspace": live.peak_with_workspace,
        "error": (plan.memory.gpu - ring) / live.peak_with_workspace - 1,
        "ring": ring,
        "pinned": live.host_arenas,
        "placement": vars(plan.placement),
    }


def recommended(job: Job, flags: dict[str, str]) -> tuple[Any, Any]:
    """The workload, and the plan that `shardwise plan` would mark."""
    from shardwise.plan.footprint import measure_footprint
    from shardwise.plan.machine import Machine
    from shardwise.plan.placement import Workload
    from shardwise.plan.request import Dtype, Precision, Request, Tier
    from shardwise.plan.search import candidate_plans, recommend
    from shardwise.plan.timing import assumed_rates

    tiers: dict[str, Any] = {flag: Tier(value) for flag, value in flags.items()}
    request = Request(
        batch_size=job.batch,
        precision=Precision.COMPACT,
        offload_grads=False,
        activation_checkpointing=True,
        **tiers,
    )
    footprint = measure_footprint(job.build_model(torch.device("meta")), request)
    machine = Machine("GPU", GPU_BYTES, HOST_BYTES)
    work = Workload(request, footprint, machine, job.sequence, is_packed=False)
    return work, recommend(candidate_plans(work, assumed_rates(machine, Dtype.BFLOAT16)), request)


def trace_step(job: Job, placement: Any) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    import shardwise as sw
    from benchmarks.fake_tensors import tracing
    from shardwise.parallel.launch import join_processes

    device = join_processes("cuda", None)
    mesh = init_device_mesh("cuda", (1,))  # Its ranks are a tensor, which must be real.
    warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
    with tracing(device) as live:
        model = job.build_model(device)
        size, offload = placement.micro_batch_size, placement.offload_activations
        sw.recompute(model, micro_batch_size=size, offload=offload)
        if placement.stage == 3:
            params, budget = placement.params.value, placement.device_budget
            sw.shard(model, 3, params=params, device_budget=budget, mesh=mesh)
        gc.collect()
        live.peak = live.peak_with_workspace = 0  # `finetune` never has the whole model there.
        tokens = torch.zeros(job.batch, job.sequence, dtype=torch.long, device=device)
        for rows in tokens.split(placement.forward_batch_size):
            output = model(rows, shift_labels=rows, use_cache=False, return_log_probs=True)
            output.log_probs.sum().backward()
    return live
