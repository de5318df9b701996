"""Load a Hugging Face model in stages, so that cheap checks come before the weights."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
)
from transformers.utils.hub import cached_file

from shardwise.formats.huggingface.folders import pretrained_files
from shardwise.plan.architecture import Architecture
from shardwise.plan.request import Dtype


class Pretrained(Architecture):
    """A model's config and tokenizer, with methods to fetch and load its weights."""

    def __init__(self, name: str, *, as_released: bool = False) -> None:
        super().__init__(name, as_released=as_released)
        self.tokenizer = self._load_tokenizer()

    def safetensors_folder(self) -> Path | None:
        """Download the safetensors files, and return their folder; None if there are none."""
        if getattr(self._config, "transformers_weights", None):
            return None  # The config names other files, which `from_pretrained` would prefer.
        with self._loading("weights"):
            if single := self._fetch(SAFE_WEIGHTS_NAME):
                return single.parent
            if index := self._fetch(SAFE_WEIGHTS_INDEX_NAME):
                for part in sorted(set(json.loads(index.read_text())["weight_map"].values())):
                    cached_file(self.name, part)
                return index.parent
        return None

    def weights_digest(self) -> str:
        """Return a hash of the config's file and of the weights' files, once they are fetched."""
        config = self._fetch(CONFIG_NAME)
        assert config
        named = getattr(self._config, "transformers_weights", None)
        digest = hashlib.sha256()
        for path in (config, *pretrained_files(config.parent, named)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:32]

    def load_generation_config(self, meta_model: PreTrainedModel) -> None:
        """Load the generation config as `from_pretrained` does, so that it is exported too."""
        with self._loading("generation config"):
            if file := self._fetch(GENERATION_CONFIG_NAME):
                meta_model.generation_config = GenerationConfig.from_pretrained(file.parent)
            elif file := self._fetch(CONFIG_NAME):
                # Older models keep these settings in the file, and the config object drops them.
                saved = json.loads(file.read_bytes())
                meta_model.generation_config = GenerationConfig.from_model_config(saved)

    def load(self, dtype: Dtype) -> PreTrainedModel:
        """Load the full model into host memory with `from_pretrained`."""
        # It would ask the Hub to convert pickled weights, on a thread that delays our exit.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        with self._loading("weights"):
            loaded: Any = self._auto_class.from_pretrained(
                self.name,
                dtype=getattr(torch, dtype),
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        model, report = self._for_text(loaded[0]), loaded[1]
        # transformers would start these weights from random values.
        absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if absent := absent & model.state_dict().keys():
            raise self._error(
                f"{len(absent)} weights are missing or not of the shape that its config gives, "
                f"such as {min(absent)}"
            )
        # It also unfreezes what the class freezes, such as sinusoidal positions.
        for name, parameter in self.meta_model(dtype).named_parameters():
            if not (parameter.requires_grad or self._as_released):
                model.get_parameter(name).requires_grad_(False)
        return model

    def _load_tokenizer(self) -> PreTrainedTokenizerBase:
        with self._loading("tokenizer"):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=False
            )
        # Without its files, a tokenizer may still load, knowing only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise self._error("it has no tokenizer files")
        if tokenizer.eos_token_id is None:
            raise self._error("its tokenizer has no EOS token to put between documents")
        # A model that also takes images may keep its template only in its processor's file.
        with self._loading("chat template"):
            if not tokenizer.chat_template and (file := self._fetch("chat_template.json")):
                tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
        return tokenizer

    def _fetch(self, name: str) -> Path | None:
        file = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)
        return Path(file) if file else None
