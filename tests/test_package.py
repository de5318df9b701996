import ast
import re
from pathlib import Path

import shardwise as sw
from support.processes import finish, start_python


def test_imports_point_up_the_architecture_pages_table():
    root = Path(sw.__file__).parent
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    layers = re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)
    assert set(layers) == {path.parent.name for path in root.glob("*/__init__.py")}
    for path in root.glob("*/**/*.py"):
        allowed = ["extras", *layers[: layers.index(path.relative_to(root).parts[0]) + 1]]
        for node in ast.walk(ast.parse(path.read_text())):
            for module in imported_by(node):
                package, _, inner = module.partition(".")
                if package == "shardwise" and inner:
                    assert inner.partition(".")[0] in allowed, f"{path} imports {module}"


def imported_by(node):
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "a relative import would escape this check"
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_a_missing_extra_gives_the_install_command():
    code = "import sys, shardwise; sys.modules['accelerate'] = None; shardwise.Trainer"
    assert "pip install 'shardwise[trainer]'" in finish(start_python(code))[2].splitlines()[-1]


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
