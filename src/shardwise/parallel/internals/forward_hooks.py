"""Running a sharded module's forward hooks around code other than its forward."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from shardwise.parallel.internals.fsdp import reset_after_error
from shardwise.parallel.internals.modules import is_foreign


@contextmanager
def as_if_in_forward(module: nn.Module) -> Iterator[None]:
    """Run the forward hooks of FSDP2 and shardwise around a block, with no inputs or output.

    Calls of `module` inside the block run only its other hooks.
    """

    def own(hooks: dict[int, Any]) -> list[int]:
        return [key for key, hook in hooks.items() if not is_foreign(hook)]

    def run(
        keys: list[int], hooks: dict[int, Any], with_kwargs: Container[int], *output: Any
    ) -> None:
        for key in keys:
            if hook := hooks.get(key):
                hook(module, (), *([{}] if key in with_kwargs else []), *output)

    before, after = module._forward_pre_hooks, module._forward_hooks
    try:
        run(own(before), before, module._forward_pre_hooks_with_kwargs)
        with _muted(before, own(before)), _muted(after, own(after)):
            yield
    except BaseException:
        reset_after_error(module)
        always = [key for key in own(after) if key in module._forward_hooks_always_called]
        run(always, after, module._forward_hooks_with_kwargs, None)
        raise
    run(own(after), after, module._forward_hooks_with_kwargs, ())


@contextmanager
def _muted(hooks: dict[int, Any], keys: list[int]) -> Iterator[None]:
    originals = {key: hooks[key] for key in keys}
    hooks.update(dict.fromkeys(keys, lambda *_: None))
    try:
        yield
    finally:
        hooks.update({key: hook for key, hook in originals.items() if key in hooks})
