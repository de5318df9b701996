"""Makes several passes over one batch differ in nothing but the weights."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_paused: set[int] = set()  # the ids of the modules that `evaluating` has taken out of training mode


def mark_random_state() -> Callable[[], None]:
    """Return a function that rewinds Python's, NumPy's and torch's generators to this point."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    on_gpu = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def rewind() -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        torch.cuda.set_rng_state_all(on_gpu)

    return rewind


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and then give each module its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    _paused.update(map(id, training))
    try:
        yield
    finally:
        _paused.difference_update(map(id, training))
        for module in training:
            module.training = True


def is_training(module: nn.Module) -> bool:
    """Whether `module` is in training mode, or has left it only for a step of ZeroFlow."""
    return module.training or id(module) in _paused


@contextmanager
def keeping_statistics(model: nn.Module) -> Iterator[None]:
    """Undo whatever batch and instance norms learn in here."""
    buffers = (b for name, b in model.named_buffers() if name.rpartition(".")[2] in _STATISTICS)
    saved = [(buffer, buffer.clone()) for buffer in buffers]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.copy_(values)
