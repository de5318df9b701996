"""DPO's reference: the log-probabilities that the starting weights give to each answer.

They are computed before the first step, and before a checkpoint replaces the starting weights, so
no second model is needed. A checkpoint holds them too, which makes a resumed run independent of
the cache, and of how another number of ranks would round them.
"""

import hashlib
import json
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from shardwise.checkpoint.extra import read_extra
from shardwise.finetune.config import RunConfig
from shardwise.finetune.data.batches import Batch, Limits
from shardwise.finetune.data.pairs import UNKNOWN, PairDataset
from shardwise.finetune.objective import run_model
from shardwise.finetune.progress import Reporter
from shardwise.finetune.resume import saved_by_finetune
from shardwise.parallel.ranks import on_every_rank, on_first_rank, rank

_KEY = "reference"  # in a checkpoint's `extra`
_SECONDS_BETWEEN_NOTES = 60
_Indexes = npt.NDArray[np.int64]
_LogProbs = npt.NDArray[np.float32]


class Reference:
    """Fills in the `reference_log_probs` of the pairs that a run will use."""

    def __init__(self, config: RunConfig, limits: Limits, reporter: Reporter) -> None:
        self._config, self._limits, self._reporter = config, limits, reporter
        named = {"training": config.corpus.train, "held-out": config.corpus.held_out}
        self._datasets = {k: v for k, v in named.items() if isinstance(v, PairDataset)}
        self._weights: str | None = None  # the digest of the files that gave the values so far

    def prepare(self, model: nn.Module) -> None:
        """Call on every rank, with the model in evaluation mode and its starting weights."""
        self._restore()
        missing = {name: self._missing(name) for name in self._datasets}
        if not any(map(len, missing.values())):
            self._reporter.note("reference", "its log-probabilities come from the checkpoint")
            return
        weights = on_first_rank(self._config.pretrained.weights_digest, OSError)
        if self._weights not in (None, weights):
            raise ValueError(
                f"--model {self._config.options.model} has other weights than those that this "
                "run began with, which are the reference for the pairs that it has not yet seen: "
                "pass the original --model"
            )
        self._weights = weights
        for name, indexes in missing.items():
            if len(indexes):
                values = self._load_or_compute(model, name, indexes)
                self._datasets[name].reference_log_probs[indexes] = values

    def to_extra(self) -> dict[str, Any]:
        """Return the values so far, as entries for a checkpoint's `extra`."""
        values = {
            pairs.digest: torch.from_numpy(pairs.reference_log_probs)
            for pairs in self._datasets.values()
            if len(pairs)
        }
        return {_KEY: {"weights": self._weights, "log_probs": values}}

    def _restore(self) -> None:
        checkpoint = self._config.checkpoint
        if checkpoint and saved_by_finetune(checkpoint) and _KEY in checkpoint.extra:
            saved = read_extra(checkpoint, rank(), self._config.machine.ranks)[_KEY]
            self._weights = saved["weights"]
            for pairs in self._datasets.values():
                if pairs.digest in saved["log_probs"]:
                    pairs.reference_log_probs[:] = saved["log_probs"][pairs.digest].numpy()

    def _missing(self, name: str) -> _Indexes:
        """Return the rows that lack values. A run of less than an epoch needs only its own."""
        pairs, options = self._datasets[name], self._config.options
        used = np.arange(len(pairs))
        if name == "training":
            used = pairs.first_used(self._config.schedule.steps * options.batch_size, options.seed)
        return used.compress(pairs.reference_log_probs[used, 0] == UNKNOWN)

    def _load_or_compute(self, model: nn.Module, name: str, indexes: _Indexes) -> _LogProbs:
        file, what = self._cache_file(name, indexes), f"{len(indexes):,} {name} pairs"
        values = on_first_rank(lambda: _read(file))
        if values is not None:
            self._reporter.note("reference", f"the log-probabilities of {what} are cached")
            return values
        self._reporter.note("reference", f"scoring {what} with the starting weights")
        computed = self._compute(model, self._datasets[name], indexes)
        if not np.isfinite(computed).all():
            raise RuntimeError(
                f"the starting weights give a {name} answer a log-probability that is not finite. "
                "In float16, the model's values may be out of range: pass another --dtype"
            )
        try:
            on_first_rank(lambda: _write(file, computed), OSError)
        except OSError as error:
            self._reporter.note("warning", f"the reference is not cached: {error}")
        return computed

    @torch.no_grad()
    def _compute(self, model: nn.Module, pairs: PairDataset, indexes: _Indexes) -> _LogProbs:
        machine, values = self._config.machine, np.zeros((len(indexes), 2), np.float32)
        size, noted = self._limits.rows * machine.ranks, time.monotonic()
        for start in range(0, len(indexes), size):
            rows = (pairs[index] for index in indexes[start : start + size].tolist())
            batch = Batch.collate([[segment] for row in rows for segment in row])
            for part in batch.split(self._limits, rank(), machine.ranks):
                log_probs = run_model(model, part, machine.device).log_probs.sum(1)
                if not part.is_dummy:
                    values[start:].reshape(-1)[part.rows] = log_probs.cpu().numpy()
            if time.monotonic() - noted > _SECONDS_BETWEEN_NOTES:
                done, noted = min(start + size, len(indexes)), time.monotonic()
                self._reporter.note("reference", f"{done:,} of {len(indexes):,} pairs")
        total: _LogProbs = np.sum(on_every_rank(lambda: values), axis=0)
        return total

    def _cache_file(self, name: str, indexes: _Indexes) -> Path:
        """The name covers all that rounds the values, so that the cache cannot change a result."""
        config = self._config
        parts = [
            *(self._weights, self._datasets[name].digest, config.dtype, self._limits),
            *(config.placement.micro_batch_size, config.placement.activation_checkpointing),
            *(config.machine.ranks, config.machine.name, torch.get_num_threads()),
            *map(version, ("shardwise", "torch", "transformers")),
        ]
        key = hashlib.sha256(json.dumps(parts, default=str).encode() + indexes.tobytes())
        return config.corpus.store.folder / f"reference-{key.hexdigest()[:32]}"


def _read(file: Path) -> _LogProbs | None:
    """Return the cached values, or None if they are missing or damaged."""
    with suppress(OSError):
        content = file.read_bytes()
        if content[:32] == hashlib.sha256(content[32:]).digest():
            return np.frombuffer(content[32:], np.float32).reshape(-1, 2)
    return None


def _write(file: Path, values: _LogProbs) -> None:
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
        draft.write(hashlib.sha256(values.tobytes()).digest() + values.tobytes())
    Path(draft.name).replace(file)
