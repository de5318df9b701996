"""Describing the host and its GPUs."""

import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from shardwise.doctor.findings import Finding, Status
from shardwise.kernels.products import multiplies_bfloat16
from shardwise.plan.machine import describe_machine
from shardwise.storage.sizes import format_bytes

_DRIVER = Path("/proc/driver/nvidia/version")


def host() -> Finding:
    machine = describe_machine(gpus=0, gpu_bytes=None, host_bytes=None, offload_dir=None)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    summary = (
        f"{machine.name}, {_bfloat16(machine.fast_bfloat16)}; "
        f"{format_bytes(machine.host_bytes)} of {format_bytes(total)} is available"
    )
    details = {
        "threads": machine.threads,
        "fast_bfloat16": machine.fast_bfloat16,
        "available_bytes": machine.host_bytes,
        "total_bytes": total,
    }
    return Finding(Status.OK, summary, details=details)


def gpus() -> Finding:
    """List the GPUs. `details["names"]` maps each device, such as "cuda:0", to its model name."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(count)}
    cuda, driver = torch.version.cuda, _driver_version()
    details = {"names": names, "cuda": cuda, "driver": driver}
    build = f"torch is built {f'for CUDA {cuda}' if cuda else 'without CUDA'}"
    software = f"{build}, and {f'the driver is {driver}' if driver else 'no driver was found'}"
    if names:
        return Finding(Status.OK, f"{count}; {software}", details=details)
    summary = f"none, so training runs on the CPU; {software}"
    if not driver:
        advice = "If this machine has an NVIDIA GPU, install its driver. Docker needs --gpus all."
        return Finding(Status.OK, summary, advice, details)
    if not cuda:
        advice = "Install a build of torch for CUDA."
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        advice = "Unset CUDA_VISIBLE_DEVICES, which may hide the GPUs."
    else:
        advice = f"Check that nvidia-smi lists a GPU, and that the driver supports CUDA {cuda}."
    return Finding(Status.WARNING, summary, advice, details)


def gpu(device: str) -> Finding:
    # Not `describe_machine`, which also launches Triton: the backend check does that.
    free, total = torch.cuda.mem_get_info(device)
    fast_bfloat16 = multiplies_bfloat16(torch.device(device))
    properties = torch.cuda.get_device_properties(device)
    capability = f"{properties.major}.{properties.minor}"
    summary = (
        f"{properties.name}, compute capability {capability}, {_bfloat16(fast_bfloat16)}; "
        f"{format_bytes(free)} of {format_bytes(total)} is free"
    )
    details = {
        "name": properties.name,
        "capability": capability,
        "fast_bfloat16": fast_bfloat16,
        "free_bytes": free,
        "total_bytes": total,
    }
    advice = []
    if free < total / 2:
        advice.append("Most of this GPU's memory is in use: nvidia-smi shows by which process.")
    if not fast_bfloat16:
        advice.append("Train in float32, or in float16 with loss scaling: this GPU's bf16 is slow.")
    status = Status.WARNING if advice else Status.OK
    return Finding(status, summary, " ".join(advice) or None, details)


def _bfloat16(is_fast: bool) -> str:
    return "native bf16" if is_fast else "emulated bf16"


def _driver_version() -> str | None:
    with suppress(OSError):
        if match := re.search(r"\b\d{3,}\.\d+(\.\d+)?", _DRIVER.read_text()):
            return match[0]
    return None
