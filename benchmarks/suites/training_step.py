"""A whole training step on a Llama shape: forward, backward and update."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product

import torch

from benchmarks import pcie
from benchmarks.isolation import run_isolated
from benchmarks.llama import JOBS
from benchmarks.machine import peak_host_bytes
from benchmarks.options import Options
from benchmarks.outcome import skipped
from benchmarks.report import Column, Result, Table, progress
from benchmarks.rows.training_step import ROWS, forward, nothing
from benchmarks.turns import clock
from shardwise.doctor.pcie import measure_pcie

FLOOR = "floor"
UNTIMED_WINDOWS = 2
COLUMNS = [
    Column("clips", "Clips"),
    Column("fp32_state", "fp32 state"),
    Column("micro_batches", "Micro-batches", ".0f"),
    Column("step_seconds", "Step, s", ".3f"),
    Column("times_floor", "x floor"),
    Column("pcie_limit_seconds", "PCIe limit, s", ".3f"),
    Column("times_pcie_limit", "x limit"),
    Column("setup_seconds", "Set-up, s", ".1f"),
    Column("peak_gpu_bytes", "GPU, GB", ".1f", 1e9),
    Column("peak_host_bytes", "Host, GB", ".2f", 1e9),
    Column("extra_host_bytes_per_parameter", "Over floor, B/param", ".1f"),
    Column("loss", "Loss", ".3f"),
]


def run(options: Options) -> Iterator[Table]:
    return run_rows(options.select(ROWS), options, partial(run_isolated, options))


def run_rows(
    names: Iterable[str], options: Options, isolate: Callable[..., Result]
) -> Iterator[Table]:
    """The link, the floor and then these rows, each by `isolate(function, *arguments)`."""
    rates = skipped((), needs_gpu=True) or isolate(measure_rates, options.size)
    results: dict[str, Result] = {}
    for name in dict.fromkeys([FLOOR, *names]):
        row = ROWS[name]
        result = skipped(("transformers", *row.packages), row.needs_gpu)
        cap = None if name == FLOOR else options.gpu_memory
        result = result or isolate(measure, name, options.size, options.steps, cap)
        results[name] = result
        if result["status"] == "ok":
            result |= {"clips": row.clips, "fp32_state": row.fp32_state}
            result |= {"micro_batches": row.micro_batches} if row.micro_batches > 1 else {}
            result |= against_floor(result, results[FLOOR], row.traffic, rates)
        summary = result.get("reason") or f"{result['step_seconds']:.3f} s"
        progress(f"training-step {name}: {summary}")
        caption = describe(options.size, results[FLOOR], rates)
        yield Table("training-step", caption, COLUMNS, results, {"pcie": rates})
        yield from speed_ups(results)


def measure_rates(size: str) -> Result:
    if size == "tiny":  # for tests, which would take long to copy gigabytes
        host = torch.empty(1 << 20, dtype=torch.uint8, pin_memory=True)
        return measure_pcie(host, torch.device("cuda", torch.cuda.current_device()))
    return pcie.measure_rates()


def measure(name: str, size: str, steps: int, gpu_memory: int | None) -> Result:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    job, row = JOBS[size], ROWS[name]
    model, tokens = job.build_model(device), job.build_tokens(device, row.micro_batches)
    result: Result = {"parameters": sum(param.numel() for param in model.parameters())}

    # The first step is part of the set-up: that is where state is allocated and kernels compile.
    start = clock()
    loop = row.build(model, tokens)
    if on_gpu and gpu_memory:  # only now, when the row has moved what it offloads
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            min(gpu_memory / torch.cuda.mem_get_info()[1], 1.0)
        )
    time_steps(loop.step, loop.wait, 1)
    until_first_update = clock() - start
    # ZenFlow's first window is unlike the rest, and DeepSpeed's update of it runs in the second.
    time_steps(loop.step, loop.wait, UNTIMED_WINDOWS * row.window - 1)

    result["timed_steps"] = steps = row.window * math.ceil(steps / row.window)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    result["step_seconds"], result["loss"] = time_steps(loop.step, loop.wait, steps)
    result["setup_seconds"] = max(0.0, until_first_update - result["step_seconds"])
    result["peak_gpu_bytes"] = torch.cuda.max_memory_allocated() if on_gpu else None
    result["peak_host_bytes"] = peak_host_bytes()
    if name == FLOOR:
        result["forward_seconds"], _ = time_steps(
            lambda: forward(model, tokens).detach(), nothing, steps
        )
    return result


def time_steps(
    step: Callable[[], torch.Tensor], wait: Callable[[], None], count: int
) -> tuple[float, float]:
    """The mean seconds and the last loss. Waiting between steps would undo their overlap."""
    start = clock()
    for _ in range(count):
        loss = step()
    wait()
    return (clock() - start) / count, loss.item()


def against_floor(
    result: Result, floor: Result, traffic: pcie.Traffic | None, rates: Result
) -> Result:
    if floor["status"] != "ok":
        return {}
    extra_bytes = result["peak_host_bytes"] - floor["peak_host_bytes"]
    floor_seconds = floor["step_seconds"] * result.get("micro_batches", 1)
    figures = {
        "times_floor": result["step_seconds"] / floor_seconds,
        "extra_host_bytes_per_parameter": extra_bytes / result["parameters"],
    }
    if traffic and rates["status"] == "ok":
        limit = traffic.limit_seconds(floor, rates)
        figures |= {"pcie_limit_seconds": limit, "times_pcie_limit": result["step_seconds"] / limit}
    return figures


def describe(size: str, floor: Result, rates: Result) -> str:
    job = JOBS[size]
    lines = [f"Training step: the {size} Llama, {job.batch} x {job.sequence} tokens a batch."]
    if floor["status"] == "ok":
        backward_seconds = floor["step_seconds"] - floor["forward_seconds"]
        lines.append(
            f"{floor['parameters']:,} parameters; forward takes {floor['forward_seconds']:.3f} s "
            f"and backward {backward_seconds:.3f} s."
        )
    if rates["status"] == "ok":
        up, down, two_way = (rates[way] / 1e9 for way in ("up", "down", "two_way"))
        lines.append(f"PCIe, GB/s: {up:.1f} up, {down:.1f} down, {two_way:.1f} each way at once.")
    else:
        lines.append(f"PCIe measurement {rates['status']}: {rates['reason']}.")
    return "\n".join(lines)


def speed_ups(results: dict[str, Result]) -> Iterator[Table]:
    """Each of our rows against each peer that takes as many micro-batches, once there is one."""
    seconds = {name: r["step_seconds"] for name, r in results.items() if r["status"] == "ok"}
    ours = [name for name in seconds if name.startswith("shardwise")]
    peers = [name for name in seconds if name not in (FLOOR, *ours)]
    rows: dict[str, Result] = {}
    for name, peer in product(ours, peers):
        if ROWS[name].micro_batches == ROWS[peer].micro_batches:
            rows.setdefault(name, {"status": "ok"})[peer] = seconds[peer] / seconds[name]
    if rows:
        caption = "Times as fast as each peer (above 1, shardwise is faster)."
        yield Table("training-step/speed-up", caption, [Column(p, p) for p in peers], rows)
