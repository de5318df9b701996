"""Ask the planner for a placement, and refuse a run that cannot fit in memory."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardwise.finetune.options import Options, Packing
from shardwise.plan.memory import minimum_memory
from shardwise.plan.placement import Workload
from shardwise.plan.request import DEFAULT_SEQ_LEN, Dtype
from shardwise.plan.search import Plan, candidate_plans, preference, recommend
from shardwise.plan.timing import assumed_rates
from shardwise.storage.sizes import format_bytes


def choose_plan(work: Workload, dtype: Dtype) -> Plan:
    """Return the planner's recommended plan, even if its estimated peak memory is too large.

    Raises:
        MemoryError: No placement has room for the weights, gradients and optimizer state alone.
    """
    if isinstance(work.request, Options):
        work = replace(work, is_packed=work.request.packing is Packing.ISOLATED)
    plans = candidate_plans(work, assumed_rates(work.machine, dtype))
    has_disk = work.request.offload_dir is not None
    allowed = [plan for plan in plans if has_disk or not plan.placement.uses_disk]
    if possible := [plan for plan in allowed if not _shortfall(work, plan)]:
        return recommend(possible, work.request)
    remedy = "see shardwise plan for what fits"
    if not has_disk and any(plan.fits for plan in plans):
        remedy = "pass --offload-dir to use a disk"
    elif work.machine.disk_is_in_memory:
        remedy = "--offload-dir is itself in memory (tmpfs), so choose one on a drive"
    raise MemoryError(f"{_shortfall(work, recommend(allowed, work.request))}: {remedy}")


def fits_in_memory(work: Workload, dtype: Dtype) -> bool:
    """Return whether the rows fit, with no compact state or disk that default rows would avoid."""
    try:
        plan = choose_plan(work, dtype)
        usual = choose_plan(replace(work, seq_len=DEFAULT_SEQ_LEN), dtype)
    except MemoryError:
        return False
    # Longer rows are always slower, so the step's time is not compared.
    return plan.fits and preference(plan, work.request)[:2] <= preference(usual, work.request)[:2]


def plan_with_choices(work: Workload, dtype: Dtype, choices: Mapping[str, Any]) -> Plan:
    """Return a plan with a checkpoint's `choices` of flags, unless those no longer fit."""
    free = choose_plan(work, dtype)
    if choices:
        with suppress(MemoryError, ValueError):  # Another flag may rule the choices out.
            same = choose_plan(replace(work, request=replace(work.request, **choices)), dtype)
            return same if same.fits else free
    return free


def _shortfall(work: Workload, plan: Plan) -> str | None:
    """Describe the memory that the plan certainly lacks, or return None if it may fit."""
    machine, placement = work.machine, plan.placement
    least = minimum_memory(work, placement)
    for place, needed, free in (
        ("on the GPU", least.gpu, machine.gpu_bytes),
        ("of host memory", least.host, machine.host_bytes),
        (f"in --offload-dir {work.request.offload_dir}", least.disk, machine.disk_bytes),
    ):
        if free is not None and needed > free:
            return (
                f"with --params {placement.params} --precision {placement.precision} --tier "
                f"{placement.tier}, weights, gradients and optimizer state need "
                f"{format_bytes(needed)} {place}, but only {format_bytes(free)} is free"
            )
    return None
