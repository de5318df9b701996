"""The private parts of DDP."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def cancel_reduction(wrapper: DistributedDataParallel) -> None:
    """Stop DDP from averaging in the next backward, as its last forward has prepared it to."""
    wrapper.reducer._reset_state()


def reset_reducer(wrapper: DistributedDataParallel) -> None:
    """Make DDP forget a backward that stopped halfway."""
    if not wrapper.static_graph:  # which cannot start again, and so raises its own error
        cancel_reduction(wrapper)
        if wrapper.find_unused_parameters:
            wrapper.reducer._get_local_used_map().zero_()


def forget_cleared_gradients(wrapper: DistributedDataParallel) -> None:
    """If the gradients of a `no_sync` backward were cleared, stop DDP from expecting them."""
    used = wrapper.reducer._get_local_used_map() if wrapper.find_unused_parameters else None
    if used is not None and used.any() and all(p.grad is None for p in wrapper.parameters()):
        used.zero_()


def running_ddp() -> nn.Module | None:
    """Return the DDP wrapper whose forward is running, if there is one."""
    wrapper: nn.Module | None = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return wrapper
