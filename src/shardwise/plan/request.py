"""The flags that `plan` and `finetune` share, as the user gave them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from shardwise.optim.registry import NAMED_OPTIMIZERS, Algorithm
from shardwise.plan.optimizers import parse_arguments
from shardwise.storage.sizes import parse_bytes

DEFAULT_SEQ_LEN = 1024


class Dtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


class ObjectiveName(StrEnum):
    SFT = "sft"
    DPO = "dpo"


class Precision(StrEnum):
    EXACT = "exact"
    COMPACT = "compact"


class Tier(StrEnum):
    """Where optimizer state or parameters are stored."""

    DEVICE = "device"
    CPU = "cpu"
    DISK = "disk"


class Overlap(StrEnum):
    NONE = "none"
    FORWARD = "forward"
    BACKWARD = "backward"


_RANGES = {
    "seq_len": (2, math.inf),
    "batch_size": (1, math.inf),
    "max_grad_norm": (0, math.inf),
    "micro_batch_size": (1, math.inf),
    "forward_batch_size": (1, math.inf),
    "stage": (0, 4),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    """Each field holds the flag of the same name. None leaves the choice to the planner."""

    objective: ObjectiveName = ObjectiveName.SFT
    optimizer: str = "adamw"
    optimizer_args: str | None = None
    seq_len: int | None = None
    batch_size: int = 8
    max_grad_norm: float = 1.0
    freeze: Sequence[str] = ()
    train_only: Sequence[str] = ()

    stage: int | None = None
    dtype: Dtype | None = None
    precision: Precision | None = None
    params: Tier | None = None
    tier: Tier | None = None
    offload_dir: Path | None = None
    device_budget: str | None = None
    host_budget: str | None = None
    overlap: Overlap | None = None
    offload_grads: bool | None = None
    micro_batch_size: int | None = None
    forward_batch_size: int | None = None
    activation_checkpointing: bool | None = None
    offload_activations: bool | None = None

    def __post_init__(self) -> None:
        check_ranges(vars(self), _RANGES)
        if self.optimizer not in NAMED_OPTIMIZERS:
            raise ValueError(
                f"--optimizer must be one of {', '.join(NAMED_OPTIMIZERS)}, not {self.optimizer!r}"
            )
        parse_arguments(self.optimizer_args)
        self._check_batch_sizes()
        if self.activation_checkpointing is False and (flag := self.needs_checkpointing):
            raise ValueError(f"{flag} does not go with --no-activation-checkpointing")
        if self.overlap is Overlap.BACKWARD and not self.algorithm.traits.can_update_in_backward:
            raise ValueError(f"--optimizer {self.optimizer} cannot take --overlap backward")
        if self.precision is Precision.COMPACT and not self.algorithm.can_be_compact:
            raise ValueError(f"--optimizer {self.optimizer} cannot take --precision compact")
        if self.offload_grads and not self.algorithm.traits.uses_gradients:
            raise ValueError(f"--optimizer {self.optimizer} has no gradients for --offload-grads")
        if self.overlap is Overlap.BACKWARD and self.dtype is Dtype.FLOAT16:
            raise ValueError(
                "--overlap backward updates weights before an overflow is known, so it cannot take "
                "--dtype float16: use --overlap forward"
            )
        if self.overlap is Overlap.BACKWARD and self.max_grad_norm:
            raise ValueError(
                "--overlap backward updates weights before the gradient norm is known, so it "
                "cannot clip: add --max-grad-norm 0, or use --overlap forward"
            )
        if self.offload_activations and not self.algorithm.traits.uses_gradients:
            raise ValueError(
                f"--optimizer {self.optimizer} keeps no activations for --offload-activations"
            )
        self._check_places()

    @property
    def algorithm(self) -> Algorithm:
        return NAMED_OPTIMIZERS[self.optimizer]

    @property
    def precisions(self) -> list[Precision]:
        """Those in which the optimizer can keep its state."""
        return list(Precision) if self.algorithm.can_be_compact else [Precision.EXACT]

    @property
    def sequences_per_example(self) -> int:
        """The sequences in each unit of `batch_size`, which must share a call of the model."""
        return 2 if self.objective is ObjectiveName.DPO else 1

    @property
    def device_budget_bytes(self) -> int | None:
        return read_size("--device-budget", self.device_budget)

    @property
    def host_budget_bytes(self) -> int | None:
        return read_size("--host-budget", self.host_budget)

    @property
    def needs_params_on_device(self) -> str | None:
        """The given flag that rules out offloading the parameters, if there is one."""
        if self.stage not in (None, 3):
            return f"--stage {self.stage}"
        return "--offload-grads" if self.offload_grads else None

    @property
    def needs_checkpointing(self) -> str | None:
        """The given flag that implies activation checkpointing, if there is one."""
        if self.offload_activations:
            return "--offload-activations"
        if self.micro_batch_size and (self.forward_batch_size or 0) > self.micro_batch_size:
            return "a --forward-batch-size above --micro-batch-size"
        if (self.micro_batch_size or 0) % self.sequences_per_example:
            return "an odd --micro-batch-size, which splits a preference pair,"
        return None

    @property
    def needs_disk(self) -> str | None:
        """The given flag that requires a disk, if there is one."""
        if self.tier is Tier.DISK:
            return "--tier disk"
        if self.params is Tier.DISK:
            return "--params disk"
        return None if self.host_budget is None else "--host-budget"

    def _check_batch_sizes(self) -> None:
        each = self.sequences_per_example
        whole = f"--batch-size {self.batch_size}" + (f" x {each}" if each > 1 else "")
        for name in ("micro_batch_size", "forward_batch_size"):
            if (size := getattr(self, name) or 0) > self.batch_size * each:
                raise ValueError(
                    f"{flag_of(name)} {size} exceeds {whole}, the sequences in a whole step"
                )
        if (self.forward_batch_size or 0) % each:
            raise ValueError(
                f"--forward-batch-size must be even with --objective {self.objective}, because "
                "the two sequences of a pair share a call of the model"
            )
        if self.forward_batch_size and (self.micro_batch_size or 0) > self.forward_batch_size:
            raise ValueError(
                f"--micro-batch-size {self.micro_batch_size} exceeds --forward-batch-size "
                f"{self.forward_batch_size}, the sequences in one call of the model"
            )

    def _check_places(self) -> None:
        keeps_blocks = self.params not in (None, Tier.DEVICE)
        if self.device_budget_bytes is not None and self.tier is Tier.DEVICE and not keeps_blocks:
            raise ValueError(
                "--device-budget needs --tier cpu or disk: --tier device keeps all state on the "
                "device"
            )
        if self.host_budget_bytes is not None and self.tier not in (None, Tier.DISK):
            raise ValueError(f"--host-budget needs --tier disk, not --tier {self.tier}")
        if self.params not in (None, Tier.DEVICE) and (flag := self.needs_params_on_device):
            raise ValueError(
                f"{flag} does not go with --params {self.params}, which means stage 3 with "
                "gradients and optimizer state off the GPU"
            )


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def check_ranges(flags: Mapping[str, Any], ranges: Mapping[str, tuple[float, float]]) -> None:
    """Raise `ValueError` for a flag that is outside its half-open range `[least, limit)`."""
    for name, (least, limit) in ranges.items():
        value = flags.get(name)
        if value is not None and not least <= value < limit:
            upper = "finite" if limit == math.inf else f"below {limit}"
            raise ValueError(f"{flag_of(name)} must be at least {least} and {upper}, not {value}")


def read_size(flag: str, text: str | None) -> int | None:
    try:
        return None if text is None else parse_bytes(text)
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from error
