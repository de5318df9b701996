"""The flags of `shardwise plan`."""

import json
import math
import warnings
from dataclasses import fields, replace
from typing import Annotated

import typer

from shardwise.cli import flags
from shardwise.cli.flags import automatic
from shardwise.optim.registry import NAMED_OPTIMIZERS, OPTIMIZERS
from shardwise.plan.request import Request, check_ranges, flag_of, read_size


def plan(
    model: flags.Model,
    gpu_memory: Annotated[
        str | None,
        automatic("The memory of each GPU, such as 24GiB.", "what is free", metavar="SIZE"),
    ] = None,
    host_memory: Annotated[
        str | None,
        automatic("The memory of the host, such as 64GiB.", "what is free", metavar="SIZE"),
    ] = None,
    gpus: Annotated[
        int | None,
        automatic("The number of GPUs; 0 plans for the CPU.", "1 with --gpu-memory, else all"),
    ] = None,
    gpu_bfloat16: Annotated[
        bool,
        typer.Option(help="Whether the GPU of --gpu-memory has bfloat16. A T4 or V100 does not."),
    ] = True,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON instead of a table, with sizes in bytes.")
    ] = False,
    show_all: Annotated[
        bool, typer.Option("--all", help="Print every row, instead of a few alternatives.")
    ] = False,
    tflops: Annotated[
        float | None, automatic("The TFLOP/s that one GPU achieves in training.", "assumed")
    ] = None,
    link_speed: Annotated[
        str | None,
        automatic(
            "PCIe bandwidth per second in each direction, such as 25GB.", "assumed", metavar="SIZE"
        ),
    ] = None,
    disk_speed: Annotated[
        str | None, automatic("Disk bandwidth per second, such as 2GB.", "assumed", metavar="SIZE")
    ] = None,
    optimizer: Annotated[
        str | None,
        automatic(f"The optimizer to plan for: one of {', '.join(NAMED_OPTIMIZERS)}.", "all"),
    ] = None,
    optimizer_args: flags.OptimizerArgs = None,
    objective: flags.Objective = Request.objective,
    seq_len: flags.SeqLen = None,
    batch_size: flags.BatchSize = Request.batch_size,
    max_grad_norm: flags.MaxGradNorm = Request.max_grad_norm,
    freeze: flags.Freeze = None,
    train_only: flags.TrainOnly = None,
    stage: flags.Stage = None,
    dtype: flags.Dtype = None,
    precision: flags.Precision = None,
    params: flags.Params = None,
    tier: flags.Tier = None,
    offload_dir: flags.OffloadDir = None,
    device_budget: flags.DeviceBudget = None,
    host_budget: flags.HostBudget = None,
    overlap: flags.Overlap = None,
    offload_grads: flags.OffloadGrads = None,
    micro_batch_size: flags.MicroBatchSize = None,
    forward_batch_size: flags.ForwardBatchSize = None,
    activation_checkpointing: flags.ActivationCheckpointing = None,
    offload_activations: flags.OffloadActivations = None,
) -> None:
    """Show which ways to fine-tune a model fit a machine. Reads only the model's config."""
    given = {name: value for name, value in locals().items() if value is not None}
    request = Request(**{f.name: given[f.name] for f in fields(Request) if f.name in given})
    if optimizer_args and not optimizer:
        raise ValueError("--optimizer-args needs --optimizer, to say which optimizer takes them")
    check_ranges(given, {"gpus": (0, math.inf), "tflops": (0.001, math.inf)})
    gpu_bytes = _positive_size("gpu_memory", gpu_memory)
    host_bytes = _positive_size("host_memory", host_memory)
    rates = {
        "flops": tflops and tflops * 1e12,
        "link": _positive_size("link_speed", link_speed),
        "disk": _positive_size("disk_speed", disk_speed),
    }
    flags.require_transformers()

    import transformers

    from shardwise.cli.plan_table import render
    from shardwise.plan.machine import describe_machine
    from shardwise.plan.report import make_report

    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(record=True) as caught:
        report = make_report(
            model,
            request,
            [optimizer] if optimizer else OPTIMIZERS,
            describe_machine(gpus, gpu_bytes, host_bytes, offload_dir, gpu_bfloat16=gpu_bfloat16),
            {name: rate for name, rate in rates.items() if rate},
        )
    report = replace(report, notes=[*(str(each.message) for each in caught), *report.notes])
    print(json.dumps(report.as_json(), indent=2) if as_json else render(report, show_all))


def _positive_size(name: str, text: str | None) -> int | None:
    nbytes = read_size(flag_of(name), text)
    # A bare "24" is surely not meant as bytes.
    if nbytes is not None and nbytes < 1000:
        raise ValueError(f"{flag_of(name)} {text} is only {nbytes} bytes: add a unit, as in 24GiB")
    return nbytes
