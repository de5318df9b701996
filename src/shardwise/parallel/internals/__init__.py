"""Every use of a private part of torch. `tests/test_internals.py` fails when torch changes one.

This file has those of tensors, modules and autograd. FSDP2's and DDP's have files of their own.
"""

import math
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

# Attributes under which wrappers keep the model, and which parameter names therefore gain.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")

# An optimizer with this attribute set is given `found_inf` by `GradScaler.step`.
HANDLES_GRAD_SCALER = "_step_supports_amp_scaling"


def is_flattened(param: Tensor) -> bool:
    """Whether FSDP1 has turned `param` into a flat parameter, or a view of one."""
    return bool(getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False))


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made this copy of a module, which shares the module's hooks."""
    return bool(getattr(module, "_is_replica", False))


def tensor_without_data(
    cls: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Any:
    """An instance of a subclass with `__torch_dispatch__`, which has a shape but no memory."""
    strides = [0] * len(shape)
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the current backward pass ends, after DDP has written the gradients."""
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


def is_in_backward() -> bool:
    """Whether the calling thread is inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def is_in_custom_function() -> bool:
    """Whether the calling thread is inside the forward of a `torch.autograd.Function`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def running_calls(module: nn.Module) -> int:
    """How many nested calls of `module` the calling thread is inside."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(f.f_code.co_name == "_call_impl" and f.f_locals["self"] is module for f in frames)


def tensors_in(value: object) -> Iterable[Tensor]:
    """The tensors in nested lists, tuples, dicts and dataclasses, as DDP finds them."""
    tensors: Iterable[Tensor] = nn.parallel.distributed._find_tensors(value)
    return tensors


def child_named(module: nn.Module, name: str) -> nn.Module | None:
    """The module's own child of that name, found in constant time."""
    return module._modules.get(name)


def without_torch_function() -> AbstractContextManager[Any]:
    """A context in which no tensor subclass's `__torch_function__` is called."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return context


def clipping_limit(frame: FrameType) -> float:
    """The norm to which `frame` is clipping gradients, or infinity if it is not one of torch's."""
    caller: FrameType | None = frame
    while caller and caller.f_globals.get("__name__") == "torch.nn.utils.clip_grad":
        if "max_norm" in caller.f_locals:
            return float(caller.f_locals["max_norm"])
        if "clip_value" in caller.f_locals:
            return 0.0
        caller = caller.f_back  # before Python 3.12, a comprehension has a frame of its own
    return math.inf


def dtensor_in_place(
    local: Tensor, mesh: "DeviceMesh", placements: Sequence["Placement"], shape: torch.Size
) -> "DTensor":
    """`DTensor.from_local`, but a shard in host memory is not copied to the mesh's device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(shape, torch.empty(shape, device="meta").stride(), local.dtype)
    spec = DTensorSpec(mesh, tuple(placements), tensor_meta=meta)
    return DTensor(local, spec, requires_grad=False)


def local_tensor(tensor: "DTensor") -> Tensor:
    """`tensor.to_local()` outside autograd, without the cost of a `no_grad` block."""
    return tensor._local_tensor


def replace_tensor(old: Tensor, values: Tensor) -> None:
    """Swap `values`, from any device, into `old`, so that references and ties to it stay valid."""
    new = nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values
    attributes = dict(vars(old))
    torch.utils.swap_tensors(old, new)
    vars(old).update(attributes)


def timeout_of(group: Any) -> timedelta | None:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)


def gradient_hooks(param: Tensor) -> Iterable[Callable[..., None]]:
    """The hooks that `register_post_accumulate_grad_hook` has put on `param`."""
    with without_torch_function():
        return list((param._post_accumulate_grad_hooks or {}).values())


def as_no_view(tensor: Tensor) -> Tensor:
    """An alias of `tensor` that autograd takes for no view. Use the original no further."""
    if tensor._base is None or not tensor.is_contiguous():
        return tensor
    alias: Tensor = torch.ops.aten._unsafe_view(tensor, tensor.shape)
    return alias


def is_view_of(tensor: Tensor, base: Tensor) -> bool:
    """Whether `tensor` is `base`, or autograd knows it as a view of `base`."""
    with without_torch_function():
        return tensor is base or tensor._base is base


def write_count(tensor: Tensor) -> int:
    """Return a counter that grows whenever `tensor` is changed in place."""
    return tensor._version


def parameters_by_name(module: nn.Module) -> dict[str, Any]:
    """Return the module's own parameter dict, in which any tensor may replace a parameter."""
    return module._parameters


def register_early_pre_hook(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """Register a forward pre-hook that runs before any other that may compute from the weights.

    It runs after FSDP2's hooks, and after those marked `prepares_weights`, which wait for updates.
    """
    hooks = module._forward_pre_hooks
    later: list[int] = []
    for key, other in hooks.items():
        is_of_fsdp = (getattr(other, "__module__", None) or "").startswith("torch.distributed.")
        is_ahead = is_of_fsdp or getattr(other, "prepares_weights", False)
        later = [] if is_ahead else [*later, key]
    handle = module.register_forward_pre_hook(hook)
    for key in later:
        hooks[key] = hooks.pop(key)
    return handle


def tables_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live tables of a module's own children and parameters."""
    return module._modules, module._parameters


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Call `step()` without the wrapper by which torch runs step hooks and marks profiles."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)
