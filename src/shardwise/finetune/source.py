"""The files of `--model`: the starting weights, and all that the output takes over from them."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from shardwise.checkpoint.exporting import export_weights, require_flushed, write_configs
from shardwise.checkpoint.live import LiveTensor, live_state
from shardwise.checkpoint.plan import RECORD_BYTES
from shardwise.checkpoint.tensors import bytes_of, read_box, torch_dtype
from shardwise.finetune.checkpoints import SOURCE_DRAFT, remove_source_folder
from shardwise.finetune.pretrained import Pretrained
from shardwise.finetune.side_files import SideFiles
from shardwise.formats.arrays.arrays import Array
from shardwise.formats.errors import CheckpointError
from shardwise.formats.huggingface import conversions, folders
from shardwise.formats.huggingface.pretrained_models import own_class
from shardwise.formats.huggingface.source_layout import SOURCE_FOLDER, SourceLayout
from shardwise.formats.opening import open_checkpoint
from shardwise.parallel.ranks import on_every_rank, on_first_rank, together
from shardwise.parallel.structure import plain_name, unwrap
from shardwise.storage.filesystem import sync_files


class Source:
    """Writes a trained model in the layout of the files that it was loaded from.

    Every rank must construct it and call its methods.
    """

    def __init__(self, pretrained: Pretrained, model: nn.Module, data: Collection[Path]) -> None:
        """Read the headers of the weights' files. Files among `data` are never carried over."""
        self._model = model
        self._side_files = together(lambda: SideFiles(pretrained, data), ValueError)
        folder = self._side_files.folder
        self._files = together(lambda: _weight_files(folder, model), CheckpointError)
        self._saved = together(lambda: _read(self._files), CheckpointError)
        self._stamps = _stamps(self._files)
        live = live_state(model, None)
        names = [*live.model_names, *live.ties]
        self._found = conversions.from_files(unwrap(model), self._saved, names)
        # `from_pretrained` makes up a few weights that files may lack, and those are trained too.
        loaded = {live.ties.get(name, name) for name in self._found.weights}
        self._found.renamed |= {name: name for name in sorted(live.model_names - loaded)}
        self._last_written: tuple[Path, set[str]] | None = None

    @property
    def unheld(self) -> dict[str, Array]:
        """The tensors of the files that the model does not hold, such as a vision tower's."""
        held = {*self._found.renamed, *(key for keys, _ in self._found.rearranged for key in keys)}
        return {key: array for key, array in self._saved.items() if key not in held}

    def export(self, folder: Path) -> None:
        """Write the model, with what it did not train and the side files."""
        require_flushed(self._model)
        is_intact = self._is_intact()
        layout = self._layout(is_intact)
        export_weights(folder, self._model, layout if is_intact else replace(layout, untrained={}))
        on_first_rank(lambda: self._side_files.write(folder), OSError)
        if layout.untrained and not is_intact:
            raise self._lost(layout)

    def add_to_checkpoint(self, checkpoint: Path) -> None:
        """Give a checkpoint what `convert --to hf` needs to write the whole model."""
        is_intact = self._is_intact()
        layout = self._layout(is_intact)
        on_first_rank(lambda: self._write_beside(checkpoint, layout, is_intact), OSError)

    def _write_beside(self, checkpoint: Path, layout: SourceLayout, is_intact: bool) -> None:
        folder, draft = checkpoint / SOURCE_FOLDER, checkpoint / SOURCE_DRAFT
        remove_source_folder(checkpoint)
        if not self._link_last_written(draft, layout):
            if layout.untrained and not is_intact:
                raise self._lost(layout)
            layout.write(draft)
            write_configs(unwrap(self._model), draft)
            self._side_files.write(draft)
        sync_files(draft)
        draft.rename(folder)
        self._last_written = folder, set(layout.untrained)

    def _link_last_written(self, draft: Path, layout: SourceLayout) -> bool:
        """Share the files of the checkpoint before, so that a tower takes its room only once."""
        if not self._last_written or self._last_written[1] != layout.untrained.keys():
            return False
        try:
            shutil.copytree(self._last_written[0], draft, copy_function=os.link)
        except OSError:  # It has been deleted, or the file system has no hard links.
            shutil.rmtree(draft, ignore_errors=True)
            return False
        return True

    def _is_intact(self) -> bool:
        return all(on_every_rank(lambda: _stamps(self._files) == self._stamps))

    def _lost(self, layout: SourceLayout) -> OSError:
        return OSError(
            f"the files of --model have changed during the run, so {len(layout.untrained)} "
            f"untrained tensors such as {min(layout.untrained)} cannot be copied from them"
        )

    def _layout(self, is_intact: bool) -> SourceLayout:
        unchanged = self._rounded_but_unchanged() if is_intact else set()
        renamed = {key: name for key, name in self._found.renamed.items() if name not in unchanged}
        rearranged = {
            key: self._saved[key].shape
            for keys, names in self._found.rearranged
            if not unchanged.issuperset(names)
            for key in keys
        }
        written = renamed.keys() | rearranged.keys()
        untrained = {key: array for key, array in self._saved.items() if key not in written}
        return SourceLayout(own_class(unwrap(self._model)).__name__, renamed, rearranged, untrained)

    def _rounded_but_unchanged(self) -> set[str]:
        """The frozen weights and buffers that are still those of the files, in another dtype."""
        model, saved = self._model, self._found.weights
        live = live_state(model, None)
        trained = {plain_name(model, n) for n, p in model.named_parameters() if p.requires_grad}

        def compare() -> set[str]:
            first_names = {name: live.ties.get(name, name) for name in saved}
            return {
                name
                for name, first in first_names.items()
                if first not in trained
                and (tensor := live.tensors.get(("model", first)))
                and tensor.dtype != torch_dtype(saved[name].dtype)
                and _is_cast_of(tensor, saved[name])
            }

        return set.intersection(*on_every_rank(compare, CheckpointError))


def _weight_files(folder: Path, model: nn.Module) -> list[Path]:
    named = getattr(unwrap(model).config, "transformers_weights", None)
    return folders.pretrained_files(folder, named)


def _read(files: list[Path]) -> dict[str, Array]:
    return {key: array for file in files for key, array in open_checkpoint(file).weights().items()}


def _stamps(files: list[Path]) -> list[tuple[int, int]] | None:
    with suppress(OSError):
        return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]
    return None


def _is_cast_of(tensor: LiveTensor, saved: Array) -> bool:
    """Whether this rank's part of `tensor` has the bits that loading `saved` gave it."""
    boxes = (box for box in tensor.box.cut(RECORD_BYTES // torch.float64.itemsize) if box.numel)
    return all(
        (bytes_of(read_box(saved, box).to(tensor.dtype)) == bytes_of(tensor.read(box))).all()
        for box in boxes
    )
