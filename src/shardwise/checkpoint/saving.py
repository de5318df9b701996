"""`save`: each rank writes its own part of a distributed checkpoint."""

import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shardwise.checkpoint.extra import as_loaded, check_extra, extra_entries
from shardwise.checkpoint.live import LiveState, LiveTensor, live_state_to_save
from shardwise.checkpoint.plan import Assignment, assign, holdings
from shardwise.checkpoint.records import RecordWriter
from shardwise.checkpoint.tensors import file_dtype
from shardwise.formats.dcp import folder as files
from shardwise.formats.dcp.manifest import Manifest, spans_of
from shardwise.formats.dcp.metadata import Entries, TensorEntry, encode_metadata
from shardwise.formats.errors import CheckpointError, failing_to
from shardwise.formats.io.spans import Span
from shardwise.formats.values import Address
from shardwise.optim.wrapper import AnyOptimizer, unwrap_optimizer
from shardwise.parallel.ranks import on_every_rank, on_first_rank, rank, together
from shardwise.storage.filesystem import sync_descriptor

Records = list[tuple[int, int]]  # the length in bytes and the CRC-32 of each record


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: AnyOptimizer | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Save a model and its optimizer, to be resumed with `load`. Call on every rank.

    Each rank writes its own shards. The checkpoint loads at any world size, stage, storage tier and
    precision. The save is atomic: a checkpoint already at `path` stays loadable until the new one
    is complete.

    Args:
        path: The folder to write. It must be the same on every rank, on a shared file system.
        model: The model, sharded or not. Its trained weights are saved as their fp32 master weights
            if `optimizer` is given.
        optimizer: A shardwise optimizer of that model, or None to save only the model.
        extra: Other state for `load` to return, such as a scheduler's state dict. Its keys are
            strings, and its values are tensors, NumPy arrays, numbers, strings or containers of
            those. It may differ between ranks.

    Raises:
        CheckpointError: On every rank, if the folder cannot be written, or the ranks pass different
            paths.
        TypeError: If `extra` holds anything else, such as a DTensor, or `optimizer` is not one of
            shardwise's.

    Example:
        >>> sw.save("run/step-100", model, optimizer, extra={"step": 100})
        >>> sw.load("run/step-100", model, optimizer)
        {'step': 100}
    """
    folder, base = Path(path).absolute(), unwrap_optimizer(optimizer)
    live = together(lambda: _describe(model, optimizer), CheckpointError)
    folders, held, extras = zip(
        *on_every_rank(lambda: (folder, holdings(live), check_extra(extra)), CheckpointError),
        strict=True,
    )
    if others := set(folders) - {folders[0]}:
        raise CheckpointError(f"the ranks save to different folders: {folders[0]}, {min(others)}")
    assignments = assign(held)
    values = live.values | extra_entries(extras)

    generation = on_first_rank(lambda: files.begin(folder), CheckpointError)
    names = [files.data_file(index, generation) for index in range(len(held))]

    def write() -> Records:
        own = [part for part in assignments if part.rank == rank()]
        return _write(folder / names[rank()], live, own, values if rank() == 0 else {})

    def commit() -> None:
        spans = [spans_of(folder / name, part) for name, part in zip(names, records, strict=True)]
        metadata = encode_metadata(_entries(assignments, values, live.ties, spans))
        weights = {str(key[1]): t for key, t in live.tensors.items() if key[0] == "model"}
        dtypes = (file_dtype(t.values.dtype).name for t in weights.values() if not t.may_differ)
        manifest = Manifest(
            world_size=len(names),
            optimizer=None if base is None else type(base).__name__,
            ties=live.ties,
            metadata_crc32=zlib.crc32(metadata),
            records=dict(zip(names, records, strict=True)),
            buffers=[name for name, tensor in weights.items() if tensor.may_differ],
            dtype=next(dtypes, None),
        )
        files.commit(folder, metadata, manifest)

    try:
        records = on_every_rank(write, CheckpointError)
        on_first_rank(commit, CheckpointError)
    except BaseException:
        if rank() == 0:
            files.abandon(folder, generation)
        raise


def _describe(model: nn.Module, optimizer: AnyOptimizer | None) -> LiveState:
    live = live_state_to_save(model, optimizer)
    # Torch's own class would take this for state that it had set up, perhaps from the weights.
    unset = {
        ("optimizer", "state", name, key)
        for name, state in live.param_states.items()
        if state.spec.needs.is_lazy and not state.step
        for key in ("step", *state.aux_state, *state.spec.fields)
    }
    live.tensors = {key: tensor for key, tensor in live.tensors.items() if key not in unset}
    for index, group in enumerate(live.groups):
        rule = unwrap_optimizer(optimizer).step_runner.rule
        for key, value in {**rule.torch_options, **group}.items():
            address = ("optimizer", "param_groups", index, key)
            if isinstance(value, Tensor):
                live.tensors[address] = LiveTensor.whole(value)
            else:
                live.values[address] = value
    live.values = {key: as_loaded(key, value) for key, value in live.values.items()}
    return live


def _write(
    path: Path, live: LiveState, assignments: Sequence[Assignment], values: Mapping[Address, Any]
) -> Records:
    with failing_to(f"write {path}"), path.open("xb") as file:
        writer = RecordWriter(file)
        for assignment in assignments:
            writer.add(live.tensors[assignment.address].read(assignment.box))
        for value in values.values():
            writer.add(value)
        file.flush()
        sync_descriptor(file.fileno())
    return writer.records


def _entries(
    assignments: Sequence[Assignment],
    values: Mapping[Address, Any],
    ties: Mapping[str, str],
    spans: Sequence[list[Span]],
) -> Entries:
    """Build the metadata entries, pairing each rank's records with its assignments in order."""
    written = [iter(own) for own in spans]
    tensors: dict[Address, TensorEntry] = {}
    for address, shape, dtype, box, writer in assignments:
        entry = tensors.setdefault(address, TensorEntry(shape, file_dtype(dtype)))
        entry.parts[box] = next(written[writer])
    # A tied weight is stored once, and listed under each of its names.
    aliases: Entries = {("model", alias): tensors["model", name] for alias, name in ties.items()}
    return {**tensors, **aliases, **dict(zip(values, written[0], strict=True))}
