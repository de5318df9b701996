"""Build the report of `shardwise plan`, and format the lines that `finetune` prints too."""

import shlex
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from shardwise.plan.architecture import Architecture
from shardwise.plan.footprint import Footprint, measure_footprint
from shardwise.plan.machine import Machine
from shardwise.plan.placement import Workload
from shardwise.plan.request import DEFAULT_SEQ_LEN, Dtype, Overlap, Request, flag_of
from shardwise.plan.search import (
    Plan,
    candidate_plans,
    choose_dtype,
    longest_sequence,
    preference,
    recommend,
)
from shardwise.plan.timing import (
    FSDP_SLOWDOWN,
    OVERHEAD_TOKENS,
    Rates,
    assumed_rates,
    floor_seconds,
)
from shardwise.plan.traffic import Traffic, step_traffic
from shardwise.storage.sizes import format_bytes

FLOAT16_NOTE = (
    "this GPU has no bfloat16, and is several times faster with --dtype float16 than in float32. "
    "But a model that was trained in bfloat16 may overflow in float16, and the run then stops with "
    "an error, so finetune's default is float32"
)
COMPACT_NOTE = (
    "compact optimizer state is rounded to 8 bits, so the trained weights will be close to those "
    "of --precision exact, but not the same"
)

_SECONDS_A_DAY = 86_400
_RUNNERS_UP = 2


@dataclass(frozen=True)
class Report:
    """The plans for each optimizer, and the recommended one."""

    model: str
    works: dict[str, Workload]  # by optimizer
    dtype: Dtype
    rates: Rates
    plans: list[Plan]
    left_out: dict[str, str]  # why each optimizer that has no plans has none
    notes: list[str]  # what building the optimizers warned of
    context_length: int | None  # the model's limit on a sequence

    @property
    def work(self) -> Workload:
        """The first optimizer's workload."""
        return next(iter(self.works.values()))

    @property
    def floor_seconds(self) -> float:
        return floor_seconds(self.work, self.rates)

    @property
    def longest_uses_disk(self) -> bool:
        """Whether `longest_seq_len` counts the plans that use a disk."""
        return self.work.request.offload_dir is not None or self.closest.placement.uses_disk

    @cached_property
    def longest_seq_len(self) -> int:
        """The longest sequence for which a plan of the first optimizer fits, or 0."""
        limit, on_disk = self.context_length, self.longest_uses_disk
        longest = longest_sequence(self.work, limit, on_disk=on_disk)
        return max(longest, self.work.seq_len if self.best else 0)

    @property
    def closest(self) -> Plan:
        """The first optimizer's best plan that fits, or else the one that comes closest."""
        return recommend(self._plans_of(self.work.request.optimizer), self.work.request)

    @property
    def best(self) -> Plan | None:
        return self.closest if self.closest.fits else None

    @property
    def shortlist(self) -> list[Plan]:
        """`closest`, a better plan that misses, the next that fit, and other optimizers' best."""
        request, closest = self.work.request, self.closest
        own = sorted(self._plans_of(request.optimizer), key=lambda plan: preference(plan, request))
        better, worse = own[: own.index(closest)], own[own.index(closest) + 1 :]
        others = dict.fromkeys(p.optimizer for p in self.plans if p.optimizer != request.optimizer)
        return [
            closest,
            *([recommend(better, request)] if better else []),
            *[plan for plan in worse if plan.fits][:_RUNNERS_UP],
            *(recommend(self._plans_of(name), request) for name in others),
        ]

    def traffic(self, plan: Plan) -> Traffic:
        return step_traffic(self.works[plan.optimizer], plan.placement)

    def _plans_of(self, optimizer: str) -> list[Plan]:
        return [plan for plan in self.plans if plan.optimizer == optimizer]

    def command(self, plan: Plan) -> list[str]:
        """Return the `finetune` command for `plan`, with each flag and its value as one item.

        FILE and DIR are placeholders for the user's data and output folder.
        """
        request, ranks = self.work.request, self.work.machine.ranks
        launcher = "shardwise" if ranks == 1 else f"torchrun --nproc-per-node {ranks} -m shardwise"
        if not self.work.machine.has_gpu and torch.cuda.is_available():
            launcher = f"CUDA_VISIBLE_DEVICES= {launcher}"
        flags: dict[str, Any] = {
            "model": self.model,
            "data": "FILE",
            "out": "DIR",
            "optimizer": plan.optimizer,
            "optimizer_args": request.optimizer_args,
            "batch_size": request.batch_size,
            "seq_len": self.work.seq_len,
            "dtype": self.dtype,
            **asdict(plan.placement),
        }
        for name in ("device_budget", "host_budget"):
            flags[name] = _exact_size(flags[name]) if flags[name] else None
        if request.objective != Request.objective:
            flags["objective"] = request.objective
        if request.max_grad_norm != Request.max_grad_norm:
            flags["max_grad_norm"] = f"{request.max_grad_norm:g}"
        if plan.placement.uses_disk:
            flags["offload_dir"] = request.offload_dir or "FOLDER_ON_SSD"
        given = (_argument(name, value) for name, value in flags.items() if value is not None)
        patterns = (
            _argument(name, pattern)
            for name in ("freeze", "train_only")
            for pattern in getattr(request, name)
        )
        return [f"{launcher} finetune", *given, *patterns]

    def as_json(self) -> dict[str, Any]:
        def describe(plan: Plan) -> dict[str, Any]:
            traffic = self.traffic(plan)
            return {
                "optimizer": plan.optimizer,
                **asdict(plan.placement),
                **{f"{place}_bytes": nbytes for place, nbytes in asdict(plan.memory).items()},
                "disk_write_bytes_per_step": plan.disk_writes,
                "step_seconds": plan.step_seconds,
                "step_over_floor": plan.step_seconds / self.floor_seconds,
                "flops_per_step": plan.time.flops,
                "upload_bytes_per_step": traffic.up,
                "download_bytes_per_step": traffic.down,
                "collective_bytes_per_step": traffic.between_ranks,
                "compute_seconds": plan.time.compute,
                "transfer_wait_seconds": plan.time.transfer_wait,
                "update_seconds": plan.time.update,
                "update_wait_seconds": plan.time.update_wait,
                "fits": plan.fits,
                "short_of": plan.short_of,
                "usable_bytes": {place.lower(): n for place, n in plan.usable.items()},
                "margin_bytes": {place.lower(): n for place, n in plan.margins.items()},
                "command": " ".join(self.command(plan)),
            }

        return {
            "model": self.model,
            "parameters": self.work.footprint.parameter_count,
            "trained_parameters": self.work.footprint.trained_count,
            "active_parameters": self.work.footprint.active_count,
            "dtype": self.dtype,
            "batch_size": self.work.request.batch_size,
            "seq_len": self.work.seq_len,
            "longest_seq_len": self.longest_seq_len,
            "floor_seconds": self.floor_seconds,
            "machine": asdict(self.work.machine),
            "assumed_rates": asdict(self.rates),
            "assumed_overheads": {
                "fsdp_slowdown": FSDP_SLOWDOWN,
                "tokens_per_micro_batch": OVERHEAD_TOKENS[self.work.machine.has_gpu],
            },
            "plans": [describe(plan) for plan in self.plans],
            "recommended": describe(self.best) if self.best else None,
            "left_out": self.left_out,
            "notes": self.notes,
        }


def make_report(
    model: str,
    request: Request,
    optimizers: Iterable[str],
    machine: Machine,
    given_rates: Mapping[str, float],
) -> Report:
    """Plan for each optimizer. `given_rates` overrides fields of the assumed `Rates`."""
    architecture = Architecture(model)
    architecture.check_seq_len(request.seq_len)
    longest = architecture.context_length or DEFAULT_SEQ_LEN
    seq_len = request.seq_len or min(DEFAULT_SEQ_LEN, longest)
    notes: list[str] = []
    if (
        machine.is_faster_in_float16
        and not request.dtype
        and request.overlap is not Overlap.BACKWARD
    ):
        request = replace(request, dtype=Dtype.FLOAT16)
        notes.append(FLOAT16_NOTE)
    dtype = choose_dtype(machine, request)
    meta_model = architecture.meta_model(dtype)
    rates = replace(assumed_rates(machine, dtype), **given_rates)
    works, left_out = {}, {}
    for name in optimizers:
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                own = replace(request, optimizer=name)
                works[name] = Workload(own, measure_footprint(meta_model, own), machine, seq_len)
            except ValueError as error:
                if name == request.optimizer:
                    raise
                left_out[name] = str(error)
        notes += dict.fromkeys(f"{name}: {each.message}" for each in caught)
    plans = [plan for work in works.values() for plan in candidate_plans(work, rates)]
    return Report(model, works, dtype, rates, plans, left_out, notes, architecture.context_length)


def format_parameters(sizes: Footprint) -> str:
    """Count the parameters, and those that are trained, active or left out if they differ."""
    remarks = []
    if sizes.trained_count < sizes.parameter_count:
        remarks.append(f"{sizes.trained_count:,} trained")
    if sizes.active_count < sizes.parameter_count:
        remarks.append(f"{sizes.active_count:,} active for a token")
    if sizes.tower_count:
        remarks.append(f"{sizes.tower_count:,} more, for images or audio, stay as they are")
    return f"{sizes.parameter_count:,} parameters" + (f" ({'; '.join(remarks)})" if remarks else "")


def format_machine(machine: Machine) -> str:
    device = machine.name + (f", {format_bytes(machine.gpu_bytes)}" if machine.has_gpu else "")
    parts = [
        f"{machine.ranks} ranks, each with {device}" if machine.ranks > 1 else device,
        f"{'native' if machine.fast_bfloat16 else 'no native'} bfloat16",
        f"{format_bytes(machine.host_bytes)} of host memory",
    ]
    if machine.disk_bytes is not None:
        parts.append(f"{format_bytes(machine.disk_bytes)} of disk")
    if machine.disk_is_in_memory:
        parts.append("--offload-dir is on tmpfs and counts as host memory")
    return ", ".join(parts)


def format_needs(plan: Plan) -> str:
    """Compare what the plan needs with what is usable, in each place."""

    def compare(place: str, margin: int) -> str:
        verdict = f"{'short by' if margin < 0 else 'leaving'} {format_bytes(abs(margin))}"
        return (
            f"{format_bytes(plan.needed[place])} of the {place}'s usable "
            f"{format_bytes(plan.usable[place])} ({verdict})"
        )

    return " and ".join(compare(*pair) for pair in plan.margins.items())


def format_disk_wear(plan: Plan) -> str:
    daily = round(plan.disk_writes * _SECONDS_A_DAY / plan.step_seconds)
    return (
        f"writes {format_bytes(plan.disk_writes)} to disk every step, about "
        f"{format_bytes(daily)} a day, which wears an SSD: compare its rated endurance (TBW)"
    )


def _argument(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    return f"{flag_of(name)} {shlex.quote(str(value))}"


def _exact_size(nbytes: int) -> str:
    return str(nbytes) if nbytes % (1 << 20) else f"{nbytes >> 20}MiB"
