"""Reading pickles without running them."""

import io
import pickle
import re
from collections import OrderedDict
from typing import Any, ClassVar, Self

import numpy as np
import torch

DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}

_EXPECTED_PACKAGES = ("torch", "pathlib")
_CONTAINERS = {("collections", "OrderedDict"): OrderedDict, ("torch", "Size"): tuple}

# Arrays and scalars of plain numbers, as in NumPy's random state.
_NUMPY_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]},
]


class Inert:
    """Stands for an instance of a class, or a call of a function, that is never even imported."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _CONTAINERS:
            return _CONTAINERS[module, name]
        if module == "torch" and name in DTYPES:
            return DTYPES[name]
        if module.partition(".")[0] not in _EXPECTED_PACKAGES:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which has no place in it")
        return type("Inert", (Inert,), {"name": name})

    def persistent_load(self, identity: Any) -> Any:
        return identity


def read_structure(data: bytes) -> Any:
    """A pickle that torch wrote for itself, with `Inert` records in the place of its objects."""
    return _InertUnpickler(io.BytesIO(data)).load()


def read_value(data: bytes) -> Any:
    """What `torch.save` wrote, if it is only tensors, NumPy numbers and plain Python data."""
    missing = [g for g in _NUMPY_GLOBALS if g not in torch.serialization.get_safe_globals()]
    try:
        with torch.serialization.safe_globals(missing):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # Torch's own message advises turning the guard off.
        named = re.search(r"GLOBAL (\S+)", str(error))
        what = named[1] if named else "an object"
        raise pickle.UnpicklingError(f"it holds {what}, which is not plain data") from None
