"""Format the planner's report as text that is 80 columns wide."""

import textwrap

from shardwise.plan.fit import HOST_SHARE
from shardwise.plan.report import (
    COMPACT_NOTE,
    Report,
    format_disk_wear,
    format_machine,
    format_needs,
    format_parameters,
)
from shardwise.plan.request import Precision, Tier
from shardwise.plan.reserve import TENSOR_SHARE, reserved_gpu_bytes
from shardwise.plan.search import Plan
from shardwise.plan.timing import FSDP_SLOWDOWN, OVERHEAD_TOKENS
from shardwise.storage.sizes import format_bytes

_WIDTH = 80
_TOPIC_WIDTH = 10
_GIB = 2**30
_HEADINGS = (
    ("", "", "", "", "", "GPU", "host", "disk", "write", "step", "", "margin"),
    ("", "optimizer", "params", "precision", "tier", *["GiB"] * 4, "s", "fits", "GiB"),
)
_FIGURES = range(5, 10)


def render(report: Report, show_all: bool) -> str:
    work, plans = report.work, report.plans if show_all else report.shortlist
    summary = (
        f"{report.model}, {format_parameters(work.footprint)} in {report.dtype}, "
        f"{work.request.batch_size} x {work.seq_len} tokens a step"
    )
    sections = [
        _answer(report),
        [*(_step(report) if report.best else ()), _longest(report)],
        [_note("model", summary), _note("machine", format_machine(work.machine)), _usable(report)],
        _table(plans, report.best),
        _footnotes(plans, report),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _answer(report: Report) -> list[str]:
    plan = report.closest
    placement = plan.placement
    needs = (
        f"with --params {placement.params} --precision {placement.precision} --tier "
        f"{placement.tier}, {plan.optimizer} needs {format_needs(plan)}"
    )
    if not plan.fits:
        fitting = ", ".join(dict.fromkeys(each.optimizer for each in report.plans if each.fits))
        other = f"--optimizer {fitting}, " if fitting else ""
        return [
            _note("no fit", f"at best, {needs}"),
            _note("try", f"{other}a shorter --seq-len, fewer memory flags, or more memory"),
        ]
    lines = [_note("it fits", needs)]
    if placement.precision is Precision.COMPACT:
        lines.append(_note("note", COMPACT_NOTE))
    if plan.disk_writes:
        lines.append(_note("warning", f"this {format_disk_wear(plan)}"))
    return [*lines, "", _wrap_command(report.command(plan))]


def _step(report: Report) -> list[str]:
    plan, floor = report.closest, report.floor_seconds
    time, traffic = plan.time, report.traffic(plan)
    moves = {
        "up": traffic.up,
        "down": traffic.down,
        "between ranks": traffic.between_ranks,
    }
    moved = ", ".join(f"{format_bytes(nbytes)} {way}" for way, nbytes in moves.items() if nbytes)
    return [
        _note(
            "step",
            f"about {plan.step_seconds:.3g} s, or {plan.step_seconds / floor:.2f}x the floor of "
            f"{floor:.3g} s (forward and backward with checkpointing and everything resident)",
        ),
        _note(
            "of that",
            f"{time.compute:.3g} s to compute {time.flops / 1e12:,.1f} TFLOP, "
            + (f"{time.transfer_wait:.3g} s to wait for transfers ({moved}), " if moved else "")
            + f"and {time.update_wait:.3g} s to wait for an update that takes {time.update:.3g} s",
        ),
    ]


def _longest(report: Report) -> str:
    longest, request = report.longest_seq_len, report.work.request
    terms = f"with {request.optimizer} and --batch-size {request.batch_size}"
    terms += "" if report.longest_uses_disk else ", without a disk"
    limit = ", the model's limit," if longest == report.context_length else ""
    return _note(
        "longest", f"{f'--seq-len {longest}{limit}' if longest else 'no length'} fits {terms}"
    )


def _usable(report: Report) -> str:
    machine, rule = report.work.machine, f"{HOST_SHARE:.0%} of the host's memory"
    if machine.has_gpu:
        reserved = format_bytes(reserved_gpu_bytes(machine, report.closest.placement))
        rule += f", and {TENSOR_SHARE:.0%} of what a GPU has after {reserved} for CUDA"
    return _note("usable", f"{rule}; the rest is for fragmentation and the estimate's error")


def _table(plans: list[Plan], best: Plan | None) -> list[str]:
    rows = [*_HEADINGS, *(_cells(plan, plan is best) for plan in plans)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        " ".join(
            cell.rjust(width) if index in _FIGURES else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _cells(plan: Plan, is_best: bool) -> tuple[str, ...]:
    placement, memory = plan.placement, plan.memory
    sizes = (memory.gpu, memory.host, memory.disk, plan.disk_writes)
    fullest = max(plan.load, key=plan.load.__getitem__)
    margin = plan.margins[fullest] / _GIB
    keeps_blocks = bool(placement.device_budget) and placement.params is not Tier.DEVICE
    keeps_state = bool(placement.host_budget or (placement.device_budget and not keeps_blocks))
    return (
        "*" if is_best else " ",
        plan.optimizer,
        placement.params + "+" * keeps_blocks,
        placement.precision,
        placement.tier + "+" * keeps_state,
        *(_figure(nbytes / _GIB) for nbytes in sizes),
        _figure(plan.step_seconds),
        "yes" if plan.fits else "no",
        f"{fullest} {margin:+.{0 if abs(margin) >= 9.95 else 1}f}",
    )


def _figure(value: float) -> str:
    return f"{value:.{0 if value >= 99.95 else 1}f}" if value else "-"


def _footnotes(plans: list[Plan], report: Report) -> list[str]:
    rates, machine = report.rates, report.work.machine
    reading = (
        "params is where weights and gradients are stored, and tier is where optimizer state is "
        "stored; + means that part of them stays on a faster tier. GPU is the peak memory of "
        "each GPU, and write is what each step writes to disk, which wears an SSD. margin is the "
        "usable memory that is left over (+) or missing (-) in the fullest place."
    )
    speeds = {
        "over PCIe": rates.link if machine.has_gpu else None,
        "in GPU memory": rates.device_memory if machine.has_gpu else None,
        "in host memory": rates.host_memory,
        "to disk": rates.disk,
    }
    listed = "".join(f"{rate / 1e9:g} GB/s {where}, " for where, rate in speeds.items() if rate)
    assumed = (
        f"{rates.flops / 1e12:g} TFLOP/s, {listed}{FSDP_SLOWDOWN - 1:.0%} more compute at stages 2 "
        f"and 3, and {OVERHEAD_TOKENS[machine.has_gpu]} tokens more for each micro-batch: step "
        "times are estimated from these"
    )
    if machine.disk_bytes is None and any(plan.placement.uses_disk for plan in plans):
        is_given = report.work.request.offload_dir is not None
        reason = "its mount reports no free space" if is_given else "pass --offload-dir to check"
        assumed += f". The disk is assumed to have room: {reason}"
    hidden = len(report.plans) - len(plans)
    return [
        _note("columns", reading),
        _note("assumed", assumed),
        *(_note("left out", f"{name}: {cause}") for name, cause in report.left_out.items()),
        *(_note("note", " ".join(text.split())) for text in report.notes),
        *([_note("more", f"--all shows {hidden} more rows")] if hidden else []),
    ]


def _wrap_command(arguments: list[str]) -> str:
    lines = [arguments[0]]
    for argument in arguments[1:]:
        if len(f"{lines[-1]} {argument} \\") > _WIDTH:
            lines.append(" ")
        lines[-1] += f" {argument}"
    return " \\\n".join(lines)


def _note(topic: str, text: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=topic.ljust(_TOPIC_WIDTH),
        subsequent_indent=" " * _TOPIC_WIDTH,
        break_on_hyphens=False,
    )
