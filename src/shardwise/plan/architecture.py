"""Read a Hugging Face model's config, without running any code that comes with the model."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedModel,
)

from shardwise.errors import explain, one_line
from shardwise.plan.request import Dtype
from shardwise.plan.towers import leave_out_towers


class Architecture:
    """The config of a causal language model, given its name on the Hub or its folder.

    A model with a vision or audio tower is built as its whole class, less the tower's modules.
    `as_released` builds it as release 0.1.0 did instead, for the runs which that began.
    """

    def __init__(self, name: str, *, as_released: bool = False) -> None:
        self.name, self._as_released = name, as_released
        _check_folder(name)
        with self._loading("config"):
            self._config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        self._auto_class = AutoModelForCausalLM if as_released else self._choose_auto_class()
        if getattr(self._config, "quantization_config", None):
            raise self._error("quantized weights cannot be trained; use the original model")

    @property
    def context_length(self) -> int | None:
        length = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        return length if isinstance(length, int) and length > 0 else None

    def check_seq_len(self, seq_len: int | None) -> None:
        longest = self.context_length
        if seq_len and longest and seq_len > longest:
            raise ValueError(f"--seq-len {seq_len} exceeds the model's limit of {longest}")

    def meta_model(self, dtype: Dtype) -> PreTrainedModel:
        """Build the model on the meta device, where tensors have shapes but take no memory."""
        with self._loading("architecture"), torch.device("meta"):
            model: PreTrainedModel = self._auto_class.from_config(
                self._config, dtype=getattr(torch, dtype), trust_remote_code=False
            )
        return self._for_text(model)

    def _choose_auto_class(self) -> Any:
        """Return the auto class that builds the model which the checkpoint holds."""
        config, kind = self._config, type(self._config)
        if config.is_encoder_decoder:
            raise self._error(
                f"a {config.model_type} with an encoder is not a causal language model"
            )
        causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
        if causal and causal.__name__ in (config.architectures or ()):
            return AutoModelForCausalLM
        # For some of these, `AutoModelForCausalLM` builds a text model of another type.
        if kind in MODEL_FOR_MULTIMODAL_LM_MAPPING and "text_config" in config.sub_configs:
            return AutoModelForMultimodalLM
        if not causal:
            raise self._error(f"a {config.model_type} is not a causal language model")
        return AutoModelForCausalLM

    def _for_text(self, model: PreTrainedModel) -> PreTrainedModel:
        if not self._as_released:
            with self._loading("text model"):
                leave_out_towers(model)
        return model

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"--model {self.name}: {cause}")

    @contextmanager
    def _loading(self, part: str) -> Iterator[None]:
        with _holding_warnings() as records:
            try:
                yield
            except Exception as error:  # Each library under transformers has its own error types.
                # transformers may log the real cause, and then raise the error of a fallback.
                logged = [f"before that: {one_line(each.getMessage())}" for each in records[-2:]]
                cause = "; ".join([explain(error), *logged])
                raise self._error(f"cannot load its {part}: {cause}") from error


@contextmanager
def _holding_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collect what transformers logs, and afterwards show what its verbosity allows."""
    logger, holder = logging.getLogger("transformers"), BufferingHandler(sys.maxsize)
    level, handlers = logger.level, logger.handlers
    logger.handlers = [holder]
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    try:
        yield holder.buffer
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        for record in holder.buffer:
            if logger.isEnabledFor(record.levelno):
                logger.handle(record)


def _check_folder(name: str) -> None:
    """Raise an error for a bad path, so that it is not looked up as a name on the Hub."""
    path = Path(name)
    if path.is_file():
        raise NotADirectoryError(f"--model {name} is a file: give the folder that holds it")
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"--model {name!r} is not a model's folder: no config.json")
    elif name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1:
        raise FileNotFoundError(f"--model {name}: no such folder")
