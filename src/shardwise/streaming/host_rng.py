"""The global generators of Python and NumPy, which torch's checkpoint does not replay."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

State = tuple[tuple[Any, ...], bytes]


def get_state() -> State:
    """Return the generators' state, in a form that `==` compares."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


@contextmanager
def forked(state: State) -> Iterator[None]:
    """Draw from `state`, and afterwards go on as if nothing had been drawn."""
    current = get_state()
    _set_state(state)
    try:
        yield
    finally:
        _set_state(current)


def _set_state(state: State) -> None:
    random.setstate(state[0])
    np.random.set_state(pickle.loads(state[1]))
