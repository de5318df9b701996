"""Optional dependencies, and how to get them."""

import importlib.util


def install_hint(extra: str) -> str:
    return f"run pip install 'shardwise[{extra}]', or pip install '.[{extra}]' in a checkout"


def require(extra: str, *packages: str, purpose: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"{purpose} needs {package}, from the {extra} extra: {install_hint(extra)}",
                name=package,
            )
