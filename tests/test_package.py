import doctest
import inspect
import re

import pytest
import torch

import shardwise as sw
from shardwise.optim.registry import OPTIMIZERS, SAM_VARIANTS
from support import battery
from support.processes import finish, start_python

REGISTERED = OPTIMIZERS | SAM_VARIANTS
OPTIMIZER_CLASSES = [algorithm.class_name for algorithm in REGISTERED.values()]
OPTIMIZER_CLASSES += ["PCGrad", "GradVac", "CAGrad"]
CALLABLES = [name for name in sw.__all__ if name not in ("checkpoint", "CheckpointError")]


@pytest.mark.parametrize("name", CALLABLES)
def test_a_public_callable_describes_each_of_its_arguments(name):
    target = getattr(sw, name)
    described = re.findall(r"^    ([\w*, ]+):", inspect.getdoc(target), re.MULTILINE)
    words = set(re.findall(r"\w+", " ".join(described)))
    parameters = inspect.signature(target).parameters.values()
    assert {each.name for each in parameters if each.kind is not each.VAR_KEYWORD} <= words


@pytest.mark.parametrize("name", [*OPTIMIZER_CLASSES, "Optimizer", "Rule", "LossScaling"])
def test_the_example_in_a_docstring_runs(name):
    names = {"sw": sw, "torch": torch, "model": torch.nn.Linear(8, 8), "batch": torch.ones(2, 8)}
    example = doctest.DocTestParser().get_doctest(getattr(sw, name).__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


def test_every_registered_optimizer_is_in_the_battery_and_has_the_registered_traits():
    for name, algorithm in REGISTERED.items():
        assert name.replace("-", " ") in battery.OPTIMIZERS
        assert getattr(sw, algorithm.class_name).traits == algorithm.traits


def test_a_missing_extra_gives_the_install_command():
    code = "import sys, shardwise; sys.modules['accelerate'] = None; shardwise.Trainer"
    assert "pip install 'shardwise[trainer]'" in finish(start_python(code))[2].splitlines()[-1]


def test_importing_loads_no_extra_and_touches_no_gpu():
    code = """
        import sys, shardwise
        assert shardwise.__version__ and "torch" not in sys.modules
        from shardwise import *
        import torch
        assert not torch.cuda.is_initialized()
        print(sorted({"transformers", "numba", "typer"} & set(sys.modules)))
    """
    assert finish(start_python(code))[:2] == (0, "[]\n")
