"""Measure the machine."""

import resource
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from shardwise.storage.host import available_host_bytes

_BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16"}
_FIRST_BFLOAT16_GPU = (8, 0)


@dataclass(frozen=True)
class Machine:
    """`free_bytes` and `fast_bfloat16` describe the device: the GPU, or the CPU without one."""

    name: str
    has_gpu: bool
    free_bytes: int
    fast_bfloat16: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self.has_gpu else "cpu")


def measure_machine() -> Machine:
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
        free_bytes=available_host_bytes(),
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
