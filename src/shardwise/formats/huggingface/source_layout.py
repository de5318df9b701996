"""What a fine-tuned model takes over from the files that it started from.

A checkpoint of `finetune` has this in a subfolder, beside the config and the tokenizer, so that it
converts to a whole model without those files.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.formats.arrays.arrays import Array, zeros
from shardwise.formats.arrays.dtypes import FLOAT32
from shardwise.formats.errors import CheckpointError, blaming, some
from shardwise.formats.huggingface.pretrained_models import Stored
from shardwise.formats.huggingface.safetensors_reader import read_arrays
from shardwise.formats.huggingface.safetensors_writer import file_parts
from shardwise.formats.io.json_files import read_json
from shardwise.formats.io.output import write_files

SOURCE_FOLDER = "source_model"
LAYOUT = "layout.json"
UNTRAINED = "untrained.safetensors"


@dataclass(frozen=True)
class SourceLayout:
    """The tensors in a model's files, by their keys there, and where their values now come from."""

    class_name: str  # of the model that was trained, which the config may not name
    renamed: dict[str, str]  # the name in memory of each key that needs no other conversion
    rearranged: dict[str, tuple[int, ...]]  # the shape of each key that does
    untrained: dict[str, Array]  # what is carried over as it is

    def arrange(self, weights: Mapping[str, Array], model: Any) -> dict[str, Stored]:
        """The tensors to write for `weights`. Only `rearranged` ones need the `model`."""
        if lacking := set(self.renamed.values()) - weights.keys():
            raise CheckpointError(f"the weights lack {some(lacking)}, which their model has")
        stored = {key: Stored.of(weights[name]) for key, name in self.renamed.items()}
        if self.rearranged:
            from shardwise.formats.huggingface import conversions

            saved = {key: zeros(shape, FLOAT32) for key, shape in self.rearranged.items()}
            found = conversions.from_files(model, saved, weights)
            own = {name: weights[name] for _, names in found.rearranged for name in names}
            prefix = f"{model.base_model_prefix}."
            for key, value in conversions.to_files(model, own, found.transforms).items():
                # The files of a base model lack the prefix that loading has added.
                bare = key.removeprefix(prefix)
                stored[bare if key not in saved and bare in saved else key] = value
        return stored | {key: Stored(array, frozenset()) for key, array in self.untrained.items()}

    def write(self, folder: Path) -> None:
        keys = {"renamed": self.renamed, "rearranged": self.rearranged}
        text = json.dumps({"class_name": self.class_name, **keys})
        tensors = file_parts(self.untrained)
        write_files({folder / LAYOUT: [text.encode()], folder / UNTRAINED: tensors}, None)

    @classmethod
    def read(cls, folder: Path) -> "SourceLayout":
        with blaming(folder / LAYOUT):
            saved = read_json(folder / LAYOUT)
            class_name = str(saved["class_name"])
            renamed = {key: str(name) for key, name in saved["renamed"].items()}
            shapes = {
                key: zeros(shape, FLOAT32).shape for key, shape in saved["rearranged"].items()
            }
        return cls(class_name, renamed, shapes, read_arrays([folder / UNTRAINED]))
