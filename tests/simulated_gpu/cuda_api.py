"""The Python side of `torch.cuda`."""

import itertools
from types import SimpleNamespace
from typing import Any

import torch

from simulated_gpu.checks import machine
from simulated_gpu.native import library

_DEFAULT_CAPACITY = 80 << 30
_OUT_OF_MEMORY, _ALREADY_REGISTERED = 2, 712


def _index(device: Any = None) -> int:
    index = device if isinstance(device, int | None) else torch.device(device).index
    return library.get_device() if index is None else index


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **known: int) -> "Stream":
        arguments = known or {"device": torch.device("cuda", _index(device))}
        return super().__new__(cls, **arguments)

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, *_: Any, **__: Any) -> "Event":
        return super().__new__(cls, "cuda")


def _stream(device: Any, number: int) -> Stream:
    return Stream(stream_id=number, device_index=_index(device), device_type=1)


def _exchange_device(index: int) -> int:
    before = library.get_device()
    if index >= 0:
        torch._C._accelerator_setDeviceIndex(index)
    return before if index >= 0 else -1


def _set_device(index: int) -> int:
    """Since CUDA 12, `cudaSetDevice` makes a context. Torch calls it only to change the device."""
    if index not in (-1, library.get_device()):
        machine.contexts.add(index)
    return _exchange_device(index)


def _set_stream(stream: torch.Stream) -> None:
    _set_device(stream.device_index)
    torch._C._accelerator_setStream(stream)


def _register(address: int, size: int, _: int) -> int:
    with machine.locked():
        machine.contexts.add(library.get_device())
        if any(at < address + size and address < at + b.size for at, b in machine.pinned.items()):
            return machine.fail_call(_ALREADY_REGISTERED)
        if not machine.can_pin:
            return machine.fail_call(_OUT_OF_MEMORY)
        machine.pin(address, size)
    return 0


def _unregister(address: int) -> int:
    with machine.locked():
        machine.contexts.add(library.get_device())
        machine.unpin(address)
    return 0


def _reset_peak(device: Any = None) -> None:
    machine.peak[_index(device)] = _allocated(device)


def _allocated(device: Any = None) -> int:
    with machine.locked():
        return machine.allocated[_index(device)]


def _capacity() -> int:
    return machine.capacity or _DEFAULT_CAPACITY


def _properties(device: Any = None) -> SimpleNamespace:
    sizes = {"total_memory": _capacity(), "multi_processor_count": 132}
    memory = {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}  # in kHz and bits
    return SimpleNamespace(name="Simulated GPU", major=9, minor=0, **sizes, **memory)


def _own_function(function: Any) -> Any:
    """Dynamo has a rule for each of torch's functions, and wants them hashable and distinct."""
    return lambda *arguments, **keywords: function(*arguments, **keywords)


def install(gpus: int) -> None:
    cuda = torch.cuda
    runtime = SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister)
    members = {
        "Stream": Stream,
        "Event": Event,
        "CudaError": lambda code: RuntimeError(f"simulated CUDA error {code}"),
        "_lazy_init": lambda: setattr(cuda, "_initialized", True),
        "_exchange_device": _set_device,
        "_maybe_exchange_device": _exchange_device,
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: gpus,
        "current_device": library.get_device,
        "set_device": lambda device: _set_device(_index(device)),
        "current_stream": lambda device=None: _stream(device, library.get_stream(_index(device))),
        "default_stream": lambda device=None: _stream(device, 0),
        "set_stream": _set_stream,
        "synchronize": lambda device=None: torch._C._accelerator_synchronizeDevice(_index(device)),
        "cudart": lambda: runtime,
        "get_device_properties": _properties,
        "mem_get_info": lambda device=None: (_capacity() - _allocated(device), _capacity()),
        "memory_allocated": _allocated,
        "memory_reserved": _allocated,
        "max_memory_allocated": lambda device=None: machine.peak[_index(device)],
        "max_memory_reserved": lambda device=None: machine.peak[_index(device)],
        "reset_peak_memory_stats": _reset_peak,
        "empty_cache": lambda: None,
        "_lazy_call": lambda call, **_: call(),
    }
    members = {name: m if isinstance(m, type) else _own_function(m) for name, m in members.items()}
    modules = cuda, cuda.random, cuda.memory
    for module, (name, member) in itertools.product(modules, members.items()):
        if module is cuda or hasattr(module, name):
            setattr(module, name, member)
    cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(gpus))
    for generator in cuda.default_generators:
        library.add_default_generator(generator._cdata)
    torch.empty(1).pin_memory()  # until torch has pinned something, `is_pinned` always says no
