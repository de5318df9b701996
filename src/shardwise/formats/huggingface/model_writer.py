"""`convert --to hf`: a checkpoint's weights, with the names and layout of a model's files."""

import json
from pathlib import Path
from typing import Any

from shardwise.formats.arrays.arrays import Array
from shardwise.formats.arrays.dtypes import Dtype
from shardwise.formats.contents import Contents
from shardwise.formats.errors import CheckpointError, some
from shardwise.formats.huggingface import adapters
from shardwise.formats.huggingface.folders import pretrained_files
from shardwise.formats.huggingface.pretrained_models import may_convert, meta_model, with_dtype
from shardwise.formats.huggingface.safetensors_reader import read_arrays
from shardwise.formats.huggingface.safetensors_writer import CONFIG, file_parts, model_files
from shardwise.formats.huggingface.source_layout import SourceLayout
from shardwise.formats.io.json_files import read_json
from shardwise.formats.io.output import write_files
from shardwise.formats.io.work import Progress


def write_hf(
    contents: Contents,
    folder: Path,
    dtype: Dtype | None,
    layout: SourceLayout | None,
    progress: Progress | None,
) -> list[str]:
    """Write only the weights, or a PEFT run's adapter, as a folder for `from_pretrained`."""
    if adapters.CONFIG in contents.side_files:
        return _write_adapter(contents, folder, dtype, progress)
    notes, config = [], None
    if file := contents.side_files.get(CONFIG):
        config = read_json(file)
    else:
        notes.append(f"there is no {CONFIG}, which from_pretrained needs: pass one with --config")
    arrays, buffers = {}, set(contents.buffers or ())
    for name, value in contents.weights().items():
        if not isinstance(value, Array):
            raise CheckpointError(f"model.{name} is not a tensor, so safetensors cannot hold it")
        arrays[name] = value if dtype is None or name in buffers else value.cast(dtype)
    if layout is not None:
        arrays = _as_in_source(arrays, layout, file)
    elif file and config is not None:
        if config.get("tie_word_embeddings", True):
            retied = {name for name in contents.ties if name.endswith("lm_head.weight")}
            arrays = {name: array for name, array in arrays.items() if name not in retied}
        if may_convert(config):
            arrays = _as_saved_by_transformers(arrays, file, contents.format, notes)
    files = model_files(folder, arrays)
    if config is not None and dtype is not None:
        files[folder / CONFIG] = [json.dumps(with_dtype(config, dtype.name), indent=2).encode()]
    write_files(files, progress)
    return notes


def note_lacking(written: Path, model: Path) -> list[str]:
    """Name the tensors in the folder `model` that `written` lacks, such as a tower's."""
    try:
        theirs, ours = (read_arrays(pretrained_files(folder)) for folder in (model, written))
    except CheckpointError:  # Only a config is asked of `model`.
        return []
    # A base model's keys have no prefix, and a tied head need not be stored.
    present = {*ours, *(key.partition(".")[2] for key in ours), "lm_head.weight"}
    lacking = theirs.keys() - present
    return [f"{model} also has {some(lacking)}, which the output lacks"] if lacking else []


def _as_in_source(
    arrays: dict[str, Array], layout: SourceLayout, config: Path | None
) -> dict[str, Array]:
    model: Any = None
    if layout.rearranged and config:
        model = meta_model(config, len(arrays), layout.class_name)
    if layout.rearranged and model is None:
        raise CheckpointError(
            f"writing {min(layout.rearranged)} needs transformers, which is not installed or "
            f"cannot build the model from {config or CONFIG}"
        )
    return {key: stored.array for key, stored in layout.arrange(arrays, model).items()}


def _as_saved_by_transformers(
    arrays: dict[str, Array], config: Path, source_format: str, notes: list[str]
) -> dict[str, Array]:
    if (model := meta_model(config, len(arrays))) is None:
        notes.append(
            f"transformers is not installed or cannot build the model from {config}, so the "
            "weights keep the checkpoint's names, which may not be those of save_pretrained"
        )
        return arrays
    from shardwise.formats.huggingface import conversions

    names = model.state_dict().keys()
    if not arrays.keys() <= names:  # They have the names of the files already.
        return arrays
    if source_format == "hf":  # A few conversions keep the name, and must not be undone twice.
        arrays = conversions.from_files(model, arrays, names).weights
    return {key: stored.array for key, stored in conversions.to_files(model, arrays).items()}


def _write_adapter(
    contents: Contents, folder: Path, dtype: Dtype | None, progress: Progress | None
) -> list[str]:
    renamed = adapters.names_by_key(contents.model)
    arrays = {key: contents.model[name] for key, name in renamed.items()} or contents.model
    arrays = {key: array.cast(dtype or array.dtype) for key, array in arrays.items()}
    write_files({folder / adapters.WEIGHTS: file_parts(arrays)}, progress)
    return []
