import ast
from pathlib import Path

import shardwise as sw
from support.processes import finish, start_python

# Each package may import those before it: the table in docs/architecture.md.
LAYERS = [
    "kernels",
    "storage",
    "parallel",
    "schedule",
    "optim",
    "formats",
    "checkpoint",
    "integrations",
    "plan",
    "finetune",
    "cli",
]


def test_imports_point_up_the_table():
    root = Path(sw.__file__).parent
    for path in root.glob("*/**/*.py"):
        allowed = ["extras", *LAYERS[: LAYERS.index(path.relative_to(root).parts[0]) + 1]]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shardwise."):
                assert node.module.split(".")[1] in allowed, f"{path} imports {node.module}"


def test_importing_loads_no_extra_and_touches_no_gpu():
    code = """
        import sys, shardwise
        assert "torch" not in sys.modules
        from shardwise import *
        import torch
        assert not torch.cuda.is_initialized()
        print(sorted({"transformers", "numba", "typer"} & set(sys.modules)))
    """
    assert finish(start_python(code))[:2] == (0, "[]\n")
