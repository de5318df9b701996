"""Take the vision and audio towers out of a model that is to be trained on text."""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

_TOWER_CONFIGS = ("vision_config", "audio_config")


class LeftOut(nn.Module):
    """Stands in for a tower or its projector. Unlike None, it cannot be skipped unnoticed."""

    device = torch.device("cpu")  # Qwen2-Audio reads its tower's even when there is no audio.

    def __init__(self, name: str, sizes: dict[str, int]) -> None:
        super().__init__()
        self.name = name
        self.sizes = sizes  # of the parameters that it had, by their names in the model

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"this model runs {self.name} even on text, so it cannot be trained on text alone"
        )


def leave_out_towers(model: PreTrainedModel) -> None:
    """Replace each module that only images or audio reach by a `LeftOut`, which has no weights."""
    names = list(_beside_text_model(model, "", _text_parts(model))) if _has_parts(model) else []
    for name in names:
        _leave_out(model, name)
    # Some models, such as Phi-4-multimodal, have their towers inside the text model.
    configs = [getattr(model.config, key, None) for key in _TOWER_CONFIGS]
    towers = tuple(type(each) for each in configs if hasattr(each, "model_type"))
    while tower := next(_modules_with_config(model, towers), None):
        _leave_out(model, tower)


def left_out(model: nn.Module) -> dict[str, int]:
    """Return the size of each parameter that `leave_out_towers` took out, by its name."""
    stubs = (module for module in model.modules() if isinstance(module, LeftOut))
    return {name: size for stub in stubs for name, size in stub.sizes.items()}


def _has_parts(model: PreTrainedModel) -> bool:
    return "text_config" in model.config.sub_configs and model.get_decoder() is not model


def _text_parts(model: PreTrainedModel) -> set[nn.Module]:
    return {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}


def _beside_text_model(module: nn.Module, prefix: str, text: set[nn.Module]) -> Iterator[str]:
    """Name the modules and parameters that are in none of `text`, and that hold none of it."""
    for name, _ in module.named_parameters(recurse=False):
        yield prefix + name
    for name, child in module.named_children():
        if child in text or next(child.parameters(), None) is None:
            continue
        if not text.isdisjoint(child.modules()):
            yield from _beside_text_model(child, f"{prefix}{name}.", text)
        elif not _embeds_tokens(child):
            yield prefix + name


def _embeds_tokens(module: nn.Module) -> bool:
    """Return whether `module` has a part of the vocabulary, as Gemma 3n's projectors have."""
    return hasattr(module, "vocab_offset")


def _modules_with_config(model: nn.Module, kinds: tuple[type, ...]) -> Iterator[str]:
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and type(module.config) in kinds:
            yield name


def _leave_out(model: Any, name: str) -> None:
    parent_name, _, attribute = name.rpartition(".")
    parent = model.get_submodule(parent_name)
    part = getattr(parent, attribute)
    named = part.named_parameters(name) if isinstance(part, nn.Module) else [(name, part)]
    sizes = {full_name: parameter.numel() for full_name, parameter in named}
    delattr(parent, attribute)
    setattr(parent, attribute, LeftOut(name, sizes))
    # Another program's checkpoint of this model has these weights.
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored, rf"^{re.escape(name)}(\.|$)"}
