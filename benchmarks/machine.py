"""The hardware, the installed versions, and this process's memory."""

import ctypes
import platform
import resource
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

PACKAGES = ("shardwise", "torch", "transformers", "deepspeed", "torchao")


def describe() -> dict[str, Any]:
    return {
        "cpu": proc_field("/proc/cpuinfo", "model name") or platform.machine(),
        "simd": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        **{package: version(package) for package in PACKAGES},
    }


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def peak_host_bytes() -> int:
    # ru_maxrss starts from the parent's peak, so it serves only where there is no VmHWM.
    if peak := proc_field("/proc/self/status", "VmHWM"):
        return int(peak.removesuffix("kB")) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def restart_host_peak() -> int:
    """Forget the peak so far, and return the memory in use now."""
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed could be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    return peak_host_bytes()


def proc_field(path: str, key: str) -> str | None:
    fields = (line.partition(":") for line in Path(path).read_text().splitlines())
    return next((value.strip() for name, _, value in fields if name.strip() == key), None)
