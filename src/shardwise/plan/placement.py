"""A workload to plan for, and a placement, which is one way to run it."""

import math
from dataclasses import dataclass

from shardwise.plan.footprint import Footprint
from shardwise.plan.machine import Machine
from shardwise.plan.request import Overlap, Precision, Request, Tier


@dataclass(frozen=True)
class Workload:
    """What the planner must fit: the user's flags, the model's sizes and the machine."""

    request: Request
    footprint: Footprint
    machine: Machine
    seq_len: int
    is_packed: bool = True  # whether a row may hold several examples, which are kept apart

    @property
    def rank_batch_size(self) -> int:
        """The sequences that each rank runs in one optimizer step."""
        examples = math.ceil(self.request.batch_size / self.machine.ranks)
        return examples * self.request.sequences_per_example

    def whole_examples(self, sequences: int) -> int:
        """Round a number of sequences up, so that it splits no preference pair."""
        return sequences + -sequences % self.request.sequences_per_example

    def accumulation_steps(self, batch_size: int) -> int:
        """Return how many batches of `batch_size` each rank runs in one optimizer step."""
        return math.ceil(self.rank_batch_size / batch_size)


@dataclass(frozen=True)
class Placement:
    """A value for every memory and speed flag, by the flag's name. Budgets are bytes per rank."""

    stage: int | None  # None means neither DDP nor FSDP
    precision: Precision
    params: Tier
    tier: Tier
    device_budget: int  # for optimizer state, or with offloaded parameters for resident blocks
    host_budget: int
    overlap: Overlap
    offload_grads: bool
    micro_batch_size: int  # the sequences that a block runs at one time
    forward_batch_size: int  # the sequences in one call of the model; more only with checkpointing
    activation_checkpointing: bool
    offload_activations: bool

    @property
    def uses_disk(self) -> bool:
        return Tier.DISK in (self.tier, self.params)
