"""Measure the machine, and share it with the other ranks."""

import os
import resource
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from shardwise.parallel.launch import join_processes, thread_share
from shardwise.parallel.ranks import on_every_rank
from shardwise.storage.host import available_host_bytes

_BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16"}
_FIRST_BFLOAT16_GPU = (8, 0)


@dataclass(frozen=True)
class Machine:
    """`free_bytes` and `fast_bfloat16` describe a rank's device: its GPU, or its share of a CPU."""

    name: str
    has_gpu: bool
    free_bytes: int
    fast_bfloat16: bool
    ranks: int = 1
    ranks_on_host: int = 1

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self.has_gpu else "cpu")


def join_ranks() -> None:
    """Under a launcher, take this rank's GPU and its share of the cores."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        join_processes()
        if threads := thread_share():
            torch.set_num_threads(threads)


def measure_machine() -> Machine:
    """The least that any rank has, so that they all make the same choices."""
    machines = on_every_rank(_measure_own_share)
    return replace(
        machines[0],
        free_bytes=min(machine.free_bytes for machine in machines),
        fast_bfloat16=all(machine.fast_bfloat16 for machine in machines),
        ranks=len(machines),
        ranks_on_host=_ranks_on_host(),
    )


def _ranks_on_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _measure_own_share() -> Machine:
    if torch.cuda.is_available():
        return Machine(
            name=torch.cuda.get_device_name(),
            has_gpu=True,
            free_bytes=torch.cuda.mem_get_info()[0],
            fast_bfloat16=torch.cuda.get_device_capability() >= _FIRST_BFLOAT16_GPU,
        )
    return Machine(
        name=f"CPU, {torch.get_num_threads()} threads",
        has_gpu=False,
        free_bytes=available_host_bytes() // _ranks_on_host(),
        fast_bfloat16=_cpu_multiplies_bfloat16(),
    )


def peak_memory(device: torch.device) -> dict[str, int]:
    """The most bytes that this process has held so far."""
    unit = 1 if sys.platform == "darwin" else 1024
    host = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    if device.type == "cuda":
        return {"gpu": torch.cuda.max_memory_allocated(device), **host}
    return host


def _cpu_multiplies_bfloat16() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and not _BFLOAT16_CPU_FLAGS.isdisjoint(cpuinfo.read_text().split())
