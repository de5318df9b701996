"""Load a Hugging Face model in stages, so that cheap checks come before the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from shardwise.finetune.options import Dtype


class Pretrained:
    """A model's config and tokenizer, and the way to its weights. Runs no code of the model's."""

    def __init__(self, name: str) -> None:
        self.name = name
        _check_folder(name)
        with self._loading("config"):
            self._config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(self._config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise self._refusal(f"a {self._config.model_type} is not a causal language model")
        if getattr(self._config, "quantization_config", None):
            raise self._refusal("quantized weights cannot be trained; use the original model")
        self.tokenizer = self._load_tokenizer()

    @property
    def context_length(self) -> int | None:
        length = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        return length if isinstance(length, int) and length > 0 else None

    def skeleton(self, dtype: Dtype) -> PreTrainedModel:
        """The model on the meta device: every shape, and no memory."""
        with self._loading("architecture"), torch.device("meta"):
            model: PreTrainedModel = AutoModelForCausalLM.from_config(
                self._config, dtype=getattr(torch, dtype), trust_remote_code=False
            )
        return model

    def load(self, dtype: Dtype) -> PreTrainedModel:
        """The whole model, on the host."""
        with self._loading("weights"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=getattr(torch, dtype),
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        model: PreTrainedModel = loaded[0]
        report = loaded[1]
        # transformers would start these weights from random values.
        absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if absent:
            raise self._refusal(
                f"{len(absent)} weights are missing or not of the shape that its config gives, "
                f"such as {min(absent)}"
            )
        return model

    def _load_tokenizer(self) -> PreTrainedTokenizerBase:
        with self._loading("tokenizer"):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=False
            )
        # Without its files, a tokenizer may still load, knowing only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise self._refusal("it has no tokenizer files")
        if tokenizer.eos_token_id is None:
            raise self._refusal("its tokenizer has no EOS token to put between documents")
        return tokenizer

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"--model {self.name}: {cause}")

    @contextmanager
    def _loading(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library under transformers has its own error types.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise self._refusal(f"cannot load its {part}: {cause}") from error


def enable_activation_checkpointing(model: PreTrainedModel) -> None:
    # transformers is renaming this method, and warns of the old name where it has both.
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


def _check_folder(name: str) -> None:
    """Keep a mistyped path from being looked up as a name on the Hub."""
    path = Path(name)
    if path.is_file():
        raise NotADirectoryError(f"--model {name} is a file: give the folder that holds it")
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"--model {name!r} is not a model's folder: no config.json")
    elif name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1:
        raise FileNotFoundError(f"--model {name}: no such folder")
