"""A simulated CUDA device for a CPU build of torch. `docs/testing.md` describes it.

Importing this package loads nothing and changes nothing. `install` makes the device.
"""

import atexit
import json
import os
from typing import Any

#: The environment variable that holds the arguments of `install`, for child processes.
SETTINGS_VARIABLE = "SIMULATED_GPU"
#: Where a Triton launch gets its values: from the plain torch kernel; the same, after compiling
#: the launch for sm_90; or from Triton's interpreter, which is slow.
KERNEL_MODES = ("reference", "compile", "interpret")

is_installed = False


class Unavailable(RuntimeError):
    """This machine lacks something that the simulator needs."""


def install(
    gpus: int = 2,
    kernels: str = "reference",
    memory: int | None = None,
    can_pin: bool = True,
    fault_log: str | None = None,
) -> None:
    """Give torch its `cuda` devices. Call this before the process's first backward.

    Args:
        gpus: How many devices there are.
        kernels: One of `KERNEL_MODES`.
        memory: The bytes of each device, or None for no limit.
        can_pin: Whether `cudaHostRegister` succeeds.
        fault_log: A file to which each new fault is added, for a parent process to read.
    """
    global is_installed
    if is_installed:
        return
    is_installed = True
    from simulated_gpu import (
        attention,
        clocks,
        collectives,
        cuda_api,
        launches,
        native,
        tensors,
        varlen,
    )
    from simulated_gpu.checks import machine

    machine.capacity, machine.can_pin, machine.fault_log = memory, can_pin, fault_log
    native.library.set_callback(machine.callback)
    atexit.register(native.library.set_callback, None)
    varlen.install()  # The device gets each operator that has a CPU kernel by now.
    native.library.install(gpus)
    clocks.follow_threads()
    cuda_api.install(gpus)
    tensors.install()
    attention.install()
    collectives.install()
    launches.install(kernels)


def child_settings(**changes: Any) -> dict[str, str]:
    """The environment variable that starts a child with other arguments of `install`."""
    settings = json.loads(os.environ.get(SETTINGS_VARIABLE, "{}"))
    return {SETTINGS_VARIABLE: json.dumps(settings | changes)}


def __getattr__(name: str) -> Any:
    if name != "machine":
        raise AttributeError(name)
    import torch  # noqa: F401 (in a child process, this import installs the simulator)

    from simulated_gpu.checks import machine

    return machine
