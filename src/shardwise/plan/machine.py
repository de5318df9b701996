"""The machine that a run must fit, either measured or described by the user."""

import os
import resource
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from shardwise import kernels
from shardwise.kernels.products import multiplies_bfloat16
from shardwise.parallel.ranks import on_every_rank
from shardwise.storage.filesystem import free_bytes, is_in_memory
from shardwise.storage.host import available_host_bytes

_FIRST_TENSOR_CORES = (7, 0)  # Volta's compute capability


@dataclass(frozen=True)
class Machine:
    """The free memory and the capabilities of the hardware that each rank runs on."""

    name: str  # the name of a rank's GPU or CPU
    gpu_bytes: int  # free on each GPU; 0 if training runs on the CPU
    host_bytes: int  # free for all the ranks of a host together
    disk_bytes: int | None = None  # free under --offload-dir; None if that is unknown
    fast_bfloat16: bool = True
    threads: int = 1  # CPU threads per rank
    ranks: int = 1
    ranks_on_host: int = 1
    has_triton: bool = True  # if False, a GPU runs the plain torch kernels
    has_cuda_context: bool = False  # whether `gpu_bytes` already excludes the CUDA context
    disk_is_in_memory: bool = False  # --offload-dir is on tmpfs, so its files take host memory
    fast_float16: bool = True  # whether it has tensor cores, which a CPU does not

    @property
    def has_gpu(self) -> bool:
        return self.gpu_bytes > 0

    @property
    def is_faster_in_float16(self) -> bool:
        """Whether float16 is this GPU's only fast dtype, as on a T4 or a V100."""
        return self.has_gpu and self.fast_float16 and not self.fast_bfloat16

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self.has_gpu else "cpu")


def measure_machine(offload_dir: Path | None) -> Machine:
    """Measure every rank, and return the minimum, so that all ranks make the same choices."""
    machines = on_every_rank(lambda: _measure_own(offload_dir))
    disks = [machine.disk_bytes for machine in machines if machine.disk_bytes is not None]
    return replace(
        machines[0],
        gpu_bytes=min(machine.gpu_bytes for machine in machines),
        host_bytes=min(machine.host_bytes for machine in machines),
        disk_bytes=min(disks, default=None),
        disk_is_in_memory=any(machine.disk_is_in_memory for machine in machines),
        fast_bfloat16=all(machine.fast_bfloat16 for machine in machines),
        fast_float16=all(machine.fast_float16 for machine in machines),
        has_triton=all(machine.has_triton for machine in machines),
        threads=min(machine.threads for machine in machines),
        ranks=len(machines),
        ranks_on_host=max(machine.ranks_on_host for machine in machines),
    )


def describe_machine(
    gpus: int | None,
    gpu_bytes: int | None,
    host_bytes: int | None,
    offload_dir: Path | None,
    *,
    gpu_bfloat16: bool = True,
) -> Machine:
    """Return one host with a rank per GPU. Each argument that is None is measured here."""
    if gpus == 0 and gpu_bytes:
        raise ValueError("--gpu-memory does not go with --gpus 0")
    if not (gpu_bfloat16 or gpu_bytes):
        raise ValueError("--no-gpu-bfloat16 describes another machine's GPU: add its --gpu-memory")
    machine = _measure_host(offload_dir)
    if gpu_bytes:
        machine = replace(
            machine, name="GPU", gpu_bytes=gpu_bytes, fast_bfloat16=gpu_bfloat16, fast_float16=True
        )
    elif gpus != 0 and torch.cuda.is_available():
        machine = _with_gpu(machine)
        gpus = gpus or torch.cuda.device_count()
    elif gpus:
        raise ValueError(f"--gpus {gpus} needs --gpu-memory: this machine has no GPU to measure")
    ranks = gpus or 1
    host_bytes = host_bytes or machine.host_bytes
    return replace(machine, host_bytes=host_bytes, ranks=ranks, ranks_on_host=ranks)


def peak_memory(device: torch.device) -> dict[str, int]:
    """Return this process's peak bytes so far, on the host and on the GPU if it uses one."""
    # ru_maxrss starts from the parent's peak, so it serves only where there is no VmHWM.
    unit = 1 if sys.platform == "darwin" else 1024
    host = _own_bytes("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if device.type == "cuda":
        return {"gpu": torch.cuda.max_memory_allocated(device), "host": host}
    return {"host": host}


def _measure_own(offload_dir: Path | None) -> Machine:
    machine = _measure_host(offload_dir)
    return _with_gpu(machine) if torch.cuda.is_available() else machine


def _measure_host(offload_dir: Path | None) -> Machine:
    ranks_on_host = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return Machine(
        name=f"CPU, {torch.get_num_threads()} threads",
        gpu_bytes=0,
        # Estimates include the libraries, so add back the memory that they already take.
        host_bytes=available_host_bytes() + ranks_on_host * _own_bytes("RssAnon"),
        disk_bytes=_free_disk_bytes(offload_dir) if offload_dir else None,
        disk_is_in_memory=offload_dir is not None and is_in_memory(offload_dir),
        fast_bfloat16=multiplies_bfloat16(torch.device("cpu")),
        fast_float16=False,
        threads=torch.get_num_threads(),
        ranks_on_host=ranks_on_host,
    )


def _with_gpu(machine: Machine) -> Machine:
    device = torch.device("cuda", torch.cuda.current_device())
    return replace(
        machine,
        name=torch.cuda.get_device_name(),
        gpu_bytes=max(torch.cuda.mem_get_info()[0], 1),
        fast_bfloat16=multiplies_bfloat16(device),
        fast_float16=torch.cuda.get_device_capability(device) >= _FIRST_TENSOR_CORES,
        has_triton=kernels.backend_for(device) is not kernels.reference,
        has_cuda_context=True,
    )


def _free_disk_bytes(folder: Path) -> int | None:
    """Return the free bytes for `folder`, whose parent must exist: a disk may be unmounted."""
    existing = folder if folder.exists() else folder.parent
    if not existing.is_dir():
        raise NotADirectoryError(f"--offload-dir {folder}: {existing} is not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(f"--offload-dir {folder}: cannot write in {existing}")
    return free_bytes(existing)


def _own_bytes(counter: str) -> int:
    with suppress(OSError):  # not Linux
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith(f"{counter}:"):
                return int(line.split()[1]) * 1024
    return 0
