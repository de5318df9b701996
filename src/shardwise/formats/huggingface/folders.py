"""Reading the folders of Trainer, Accelerate and `save_pretrained`.

In these, the weights, the optimizer and the scheduler each have their own files. *Side files* are
the others, such as the config and the tokenizer, which a conversion copies unchanged.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shardwise.formats.contents import Contents, Hints
from shardwise.formats.dcp.manifest import MANIFEST
from shardwise.formats.dcp.reader import DcpFolder
from shardwise.formats.errors import CheckpointError, MissingFilesError, blaming, inside, some
from shardwise.formats.huggingface import adapters, safetensors_reader
from shardwise.formats.huggingface.pretrained_models import is_pretrained, may_convert, meta_model
from shardwise.formats.huggingface.safetensors_writer import CONFIG, INDEX
from shardwise.formats.huggingface.source_layout import SOURCE_FOLDER
from shardwise.formats.io.json_files import read_json
from shardwise.formats.io.spans import ZIP_MAGIC, Checksum, Span
from shardwise.formats.state.merging import merge
from shardwise.formats.state.state_dicts import interpret
from shardwise.formats.torch_save.unpickle import read_file

TRAINER_STATE = "trainer_state.json"
SCHEDULER = "scheduler.pt"
#: The subfolder of a Trainer checkpoint in which `sw.Trainer` saves the model and optimizer.
OURS_IN_TRAINER = "shardwise"

_PRETRAINED = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# In order of preference. A star stands for the rank.
_WEIGHTS = (
    "pytorch_model_fsdp_0",
    "pytorch_model_fsdp.bin",
    "pytorch_model_fsdp_0_rank*.bin",
    "pytorch_model_fsdp_rank*.bin",
    *_PRETRAINED,
    adapters.WEIGHTS,
)
_OPTIMIZERS = ("optimizer_0", "optimizer.bin", "optimizer.pt", "optimizer_0_rank*.bin")
_SECOND_PARTS = ("optimizer_1*", "model_1.safetensors", "pytorch_model_1.bin", "*_fsdp_1*")
_SCHEDULERS = (SCHEDULER, "scheduler.bin")
# Copied byte for byte, and never run.
_SIDE_FILES = (
    *("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"),
    *("*.spm", "*.tokenizer", "bpe.codes", "dict.txt"),
    *("training_args.bin", "rng_state*.pth", "random_states_*.pkl", "custom_checkpoint_*.pkl"),
    *("sampler*.bin", "dl_state_dict*.bin", "scaler.pt", adapters.WEIGHTS, *_SCHEDULERS),
)
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".pkl")
_NOT_RESUMED_FROM = "training_args.bin"
_RANK = re.compile(r"rank(\d+)\.bin")
# Where the Hub's cache keeps a file: by repository, or in a store that all repositories share.
_HUB_BLOB = re.compile(r".*/blobs/([0-9a-f]{2}/)?[^/]+")


def has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (*_WEIGHTS, "*.safetensors"))


def has_optimizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _OPTIMIZERS)


def read_folder(folder: Path, hints: Hints) -> Contents:
    if second := [path for pattern in _SECOND_PARTS for path in folder.glob(pattern)]:
        raise CheckpointError(
            f"{second[0]} holds a second model or optimizer, but only one is supported"
        )
    contents = Contents(folder, "hf")
    weights = _find(folder, _WEIGHTS) or safetensors_reader.files_without_index(folder)
    index, listed = weights[0], {}
    if index.name.endswith(".index.json"):
        listed = safetensors_reader.read_index(index)
        weights = sorted(set(listed.values()))
    contents.is_in_order = weights[0].suffix != ".safetensors" and not listed
    if weights[0].suffix == ".safetensors":
        tree = {"model": safetensors_reader.read_arrays(weights)}
        if safetensors_reader.has_our_keys(tree["model"]):
            return safetensors_reader.from_our_keys(folder, tree["model"])
        if weights[0].name == adapters.WEIGHTS:
            own = adapters.names_by_key(hints.names)
            tree["model"] = {own.get(key, key): array for key, array in tree["model"].items()}
    else:
        tree = {"model": _read_part(contents, weights, "model")}
    # Given a model, its own names decide what is missing, as they do in `from_pretrained`.
    if not hints.names and (lost := {name for name in listed if name not in tree["model"]}):
        raise CheckpointError(f"{listed[min(lost)]} lacks {some(lost)}, which {index.name} lists")
    if optimizer := _find(folder, _OPTIMIZERS):
        tree["optimizer"] = _read_part(contents, optimizer, "optimizer")
    if optimizer or "fsdp" in weights[0].name:
        contents.format = "trainer" if (folder / TRAINER_STATE).exists() else "accelerate"
    if contents.format == "trainer" and index.name in _PRETRAINED:
        tree["model"] = _as_in_memory(tree["model"], folder / CONFIG)
    return interpret(contents, tree, hints, optimizer[0] if optimizer else None)


def _as_in_memory(saved: dict[str, Any], config: Path) -> dict[str, Any]:
    """Undo the conversions of `save_pretrained`, which Trainer's optimizer state has not had."""
    if not (config.is_file() and may_convert(read_json(config))):
        return saved
    if not is_pretrained(model := meta_model(config, len(saved))):
        return saved
    from shardwise.formats.huggingface.conversions import from_files

    return from_files(model, saved, model.state_dict()).weights


def pretrained_files(folder: Path, named: str | None = None) -> list[Path]:
    """The files that `from_pretrained` reads weights from, unless the config has `named` one."""
    files = [inside(folder, named, folder / CONFIG)] if named else _find(folder, _PRETRAINED)
    if not files:
        raise CheckpointError(f"{folder} has no {_PRETRAINED[0]}")
    if files[0].name.endswith(".index.json"):
        return sorted(set(safetensors_reader.read_index(files[0]).values()))
    return files


def without_training_state(side_files: Mapping[str, Path]) -> dict[str, Path]:
    state = (*_TORCH_SUFFIXES, TRAINER_STATE)
    return {name: file for name, file in side_files.items() if not name.endswith(state)}


def add_side_files(contents: Contents, folder: Path, patterns: Iterable[str] = ()) -> None:
    """List the side files, and add the scheduler's and Trainer's state to `contents.extra`.

    Args:
        patterns: More names to count as side files.
    """
    # `glob` would skip a plain name that is a broken symlink.
    patterns = (*_SIDE_FILES, *patterns)
    named = (file for file in folder.iterdir() if any(map(file.match, patterns)))
    nested = (*folder.glob(_MORE_TEMPLATES), *folder.glob(f"{SOURCE_FOLDER}/**/*"))
    for file in sorted((*named, *nested)):
        is_own = file.name == MANIFEST or file.name.endswith(".index.json")
        # Follow a symlink out of the folder only into the Hub's cache: others could leak any file.
        target = file.resolve()
        if not (target.is_relative_to(folder.resolve()) or _HUB_BLOB.fullmatch(str(target))):
            contents.notes.append(
                f"{file} is a symlink that leaves its folder, so it is not copied"
            )
        elif not target.exists():
            contents.notes.append(f"{file} is a symlink to a missing file, so it is not copied")
        elif file.is_file() and not is_own:
            contents.side_files[str(file.relative_to(folder))] = file
    if contents.groups is None and contents.unreadable is None:
        if set(_SCHEDULERS) & contents.side_files.keys():
            contents.notes.append(f"{folder} has scheduler state, but no optimizer state")
        return
    for name in set(_SCHEDULERS) & contents.side_files.keys():
        scheduler, checksums = read_file(folder / name)
        contents.extra.setdefault("lr_scheduler", scheduler)
        contents.checksums += checksums
    if file_of_state := contents.side_files.get(TRAINER_STATE):
        contents.extra.setdefault("trainer_state", read_json(file_of_state))


def resumed_checksums(contents: Contents) -> list[Checksum]:
    """The checksums of the side files that a resume reads, such as the random state's."""
    return side_checksums(f for name, f in contents.side_files.items() if name != _NOT_RESUMED_FROM)


def side_checksums(files: Iterable[Path]) -> list[Checksum]:
    """The checksums of those side files that `torch.save` wrote. The others carry none."""
    checksums = []
    for file in files:
        if file.suffix in _TORCH_SUFFIXES:
            with blaming(file), file.open("rb") as opened:
                if opened.read(len(ZIP_MAGIC)) == ZIP_MAGIC:
                    checksums.append(Checksum(Span.whole(file), None, "its content"))
    return checksums


def _find(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    for pattern in patterns:
        found = list(folder.glob(pattern))
        if found and "*" in pattern:
            found = [folder / pattern.replace("*", str(rank)) for rank in range(len(found))]
            if missing := [file for file in found if not file.is_file()]:
                raise MissingFilesError(missing, format="accelerate")
        if found:
            return found
    return []


def _read_part(contents: Contents, paths: list[Path], key: str) -> Any:
    if paths[0].is_dir():
        stored = DcpFolder(paths[0])
        contents.checksums += stored.checksums
        contents.world_size = stored.world_size
        return stored.tree.get(key, stored.tree)
    archives = {path: read_file(path) for path in paths}
    contents.checksums += [
        checksum for archive in archives.values() for checksum in archive.checksums
    ]
    if _RANK.search(paths[0].name):
        contents.world_size = len(paths)
    return merge({path: archive.value for path, archive in archives.items()}, (key,))
