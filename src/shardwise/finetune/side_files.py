"""The files of `--model` other than its weights, which the output takes over.

Transformers would rewrite the config and the tokenizer in its own version's format, which an older
server may misread: one that does not know `rope_parameters` uses the default `rope_theta`.
"""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import utils
from transformers.dynamic_module_utils import get_relative_imports
from transformers.utils.hub import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE, cached_file

from shardwise.finetune.output import SUMMARY_NAME
from shardwise.finetune.pretrained import Pretrained
from shardwise.formats.contents import Contents
from shardwise.formats.errors import CheckpointError
from shardwise.formats.huggingface import folders
from shardwise.formats.huggingface.pretrained_models import with_dtype
from shardwise.formats.huggingface.source_layout import SOURCE_FOLDER
from shardwise.formats.io.json_files import read_json

_CONFIGS = (utils.CONFIG_NAME, utils.GENERATION_CONFIG_NAME)
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER = (
    *(_TOKENIZER_CONFIG, "tokenizer.json", "tokenizer.model*"),
    *("special_tokens_map.json", "added_tokens.json"),
    *(CHAT_TEMPLATE_FILE, f"{CHAT_TEMPLATE_DIR}/*.jinja"),
)
_PROCESSOR = (utils.IMAGE_PROCESSOR_NAME, utils.PROCESSOR_NAME, utils.VIDEO_PROCESSOR_NAME)
_LEGACY_TEMPLATE = "chat_template.json"
# These are asked of the Hub too. The files of a local folder are found by listing it.
_ON_THE_HUB = (
    *(*_PROCESSOR, _LEGACY_TEMPLATE, utils.AUDIO_TOKENIZER_NAME, "tekken.json"),
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md"),
)
_LICENCES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
_OF_ANOTHER_RUN = ("adapter_*", "*_results.json", SUMMARY_NAME, f"{SOURCE_FOLDER}/*")


class SideFiles:
    """Copies a model's side files, and edits only the dtype, the stop tokens and the template."""

    def __init__(self, pretrained: Pretrained, data: Collection[Path]) -> None:
        """Find the files, and download those on the Hub. Files among `data` are left out."""
        name, self._tokenizer = pretrained.name, pretrained.tokenizer
        vocabulary = tuple(self._tokenizer.vocab_files_names.values())
        for each in (*_ON_THE_HUB, *vocabulary):
            _fetch(name, each)
        self.folder = (_fetch(name, utils.CONFIG_NAME) or Path(name, utils.CONFIG_NAME)).parent
        patterns = (*_TOKENIZER, *vocabulary)
        self._files = _list(self.folder, (*patterns, *_LICENCES, *_fetch_code(name)), data)
        found = (file for pattern in patterns for file in self.folder.glob(pattern))
        tokenizer = {str(file.relative_to(self.folder)) for file in found}
        # A symlink that leaves the folder is not copied, and then transformers writes the files.
        self._has_tokenizer = tokenizer <= self._files.keys()
        # The output cannot load without these, so they are read now, in case the folder changes.
        needed = self._files.keys() & {*_CONFIGS, *tokenizer}
        self._held = {each: self._files.pop(each).read_bytes() for each in needed}

    def write(self, folder: Path) -> None:
        """Write the files to `folder`, which has the trained model's configs already."""
        if not self._has_tokenizer:
            self._tokenizer.save_pretrained(folder)
        for name, content in self._held.items():
            if name == utils.CONFIG_NAME:
                _restore_config(folder / name, content)
            elif name == utils.GENERATION_CONFIG_NAME:
                _restore_generation_config(folder / name, content)
            elif self._has_tokenizer:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
        for name, file in self._files.items():
            if not (folder / name).exists():
                shutil.copyfile(file, folder / name)
        if isinstance(template := self._tokenizer.chat_template, str):
            _set_template(folder, template)


def _fetch(model: str, name: str) -> Path | None:
    file = cached_file(
        model,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(file) if file else None


def _fetch_code(model: str) -> set[str]:
    """Name the files that `auto_map` entries need. They are copied, and never run.

    Without them, the output would not load with `trust_remote_code=True`.
    """
    configs = (_fetch(model, name) for name in (utils.CONFIG_NAME, _TOKENIZER_CONFIG, *_PROCESSOR))
    waiting = [module for file in configs if file for module in _auto_modules(file)]
    names = set()
    while waiting:
        module = waiting.pop()
        # Other names are of another repository's code, as in `owner/repo--module`.
        if module.isidentifier() and (name := f"{module}.py") not in names:
            names.add(name)
            if file := _fetch(model, name):
                with suppress(UnicodeDecodeError):
                    waiting += get_relative_imports(file)
    return names


def _auto_modules(config: Path) -> Iterator[str]:
    entries = _read_if_valid(config).get("auto_map")
    for entry in entries.values() if isinstance(entries, dict) else [entries]:
        for reference in entry if isinstance(entry, list) else [entry]:
            if isinstance(reference, str):
                yield reference.rpartition(".")[0]


def _list(folder: Path, patterns: Collection[str], data: Collection[Path]) -> dict[str, Path]:
    folders.add_side_files(contents := Contents(folder, "hf"), folder, patterns)
    private = {path.resolve() for path in data}
    return {
        name: file
        for name, file in folders.without_training_state(contents.side_files).items()
        if not any(map(Path(name).match, _OF_ANOTHER_RUN)) and file.resolve() not in private
    }


def _restore_config(file: Path, original: bytes) -> None:
    saved = json.loads(original)
    edited = with_dtype(saved, read_json(file)["dtype"])
    edited.pop("transformers_weights", None)  # The output's weight files have the usual names.
    file.write_bytes(original if edited == saved else _encode(edited))


def _restore_generation_config(file: Path, original: bytes) -> None:
    saved = json.loads(original)
    stops = read_json(file).get("eos_token_id") if file.exists() else None
    is_same = stops is None or _as_list(stops) == _as_list(saved.get("eos_token_id"))
    file.write_bytes(original if is_same else _encode(saved | {"eos_token_id": stops}))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _set_template(folder: Path, template: str) -> None:
    """Put the template that was trained on wherever a tokenizer or a processor looks for one."""
    file, config = folder / CHAT_TEMPLATE_FILE, folder / _TOKENIZER_CONFIG
    own = _read_if_valid(config).get("chat_template")
    if (file.read_text(encoding="utf-8") if file.exists() else own) != template:
        file.write_text(template, encoding="utf-8")
        _replace_template(config, template)
    shutil.rmtree(folder / CHAT_TEMPLATE_DIR, ignore_errors=True)
    for name in (_LEGACY_TEMPLATE, utils.PROCESSOR_NAME):
        _replace_template(folder / name, template)


def _replace_template(file: Path, template: str) -> None:
    saved = _read_if_valid(file)
    if saved.get("chat_template") not in (None, template):
        file.write_bytes(_encode(saved | {"chat_template": template}))


def _read_if_valid(file: Path) -> Any:
    """A damaged file that the run did not need, such as the processor's, is only copied."""
    with suppress(CheckpointError):
        return read_json(file)
    return {}


def _encode(config: dict[str, Any]) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()
