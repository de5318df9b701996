"""Fit a job to a machine. These are pure functions of measured sizes; a given option wins."""

import math
from dataclasses import dataclass, replace

from shardwise.finetune.machine import Machine
from shardwise.finetune.options import Dtype, Options, Overlap, Tier
from shardwise.storage.sizes import format_bytes, parse_bytes

# The rest is for fragmentation, library workspaces and the optimizer's transfer buffers.
_USABLE_SHARE = 0.85
# A larger forward pass costs memory and gains little speed.
_GPU_MICRO_BATCH_TOKENS = 8192
_CPU_MICRO_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Footprint:
    """Bytes that a job needs, or one rank of it. Activations are for one token."""

    weights: int
    gradients: int
    state: int
    activations: int
    checkpointed_activations: int
    gathered: int  # the weights that stage 3 holds whole at one time
    buffers: int = 0  # an estimate of DDP's or FSDP's own

    def on_one_rank(self, stage: int | None, ranks: int) -> "Footprint":
        if stage is None:
            return self
        state = self.state // ranks if stage else self.state
        if stage < 2:
            # While they accumulate, gradients are outside DDP's buckets.
            return replace(self, state=state, buffers=self.gradients)
        return replace(
            self,
            weights=self.weights // ranks + (self.weights if stage == 2 else 0),
            gradients=self.gradients // ranks,
            state=state,
            # Gradients before they are reduced, and at stage 3 their weights.
            buffers=self.gathered * (1 if stage == 2 else 2),
        )


@dataclass(frozen=True)
class Placement:
    tier: Tier
    device_budget: int
    overlap: Overlap
    offload_grads: bool
    micro_batch_size: int
    activation_checkpointing: bool


def choose_dtype(machine: Machine, options: Options) -> Dtype:
    return options.dtype or (Dtype.BFLOAT16 if machine.fast_bfloat16 else Dtype.FLOAT32)


def choose_stage(machine: Machine, whole: Footprint, seq_len: int, options: Options) -> int | None:
    """The stage that talks least, of those that give nothing up. None is no wrapper at all."""
    if options.stage is not None or machine.ranks == 1:
        return options.stage
    for stage in (0, 1):  # Stage 2 talks more than these, and saves little.
        own = whole.on_one_rank(stage, machine.ranks)
        per_token = own.activations
        if options.activation_checkpointing:
            per_token = own.checkpointed_activations
        activations = _wanted_sequences(machine, seq_len, options) * seq_len * per_token
        if own.gradients + own.state + activations <= _room_beside_weights(machine, own):
            return stage
    return 3


def choose_placement(
    machine: Machine, footprint: Footprint, seq_len: int, options: Options
) -> Placement:
    """Short of memory, give up activations, then state, then micro-batch size, then gradients."""
    room = _room_beside_weights(machine, footprint)
    if not machine.has_gpu or options.tier is Tier.DEVICE:
        room -= footprint.state
        movable_state = 0
    else:
        movable_state = footprint.state

    most_sequences = _wanted_sequences(machine, seq_len, options)
    checkpointing = options.activation_checkpointing
    if checkpointing is None:
        activations = most_sequences * seq_len * footprint.activations
        checkpointing = footprint.gradients + movable_state + activations > room
    per_token = footprint.checkpointed_activations if checkpointing else footprint.activations
    per_sequence = seq_len * per_token

    offload_grads = options.offload_grads
    if offload_grads is None:
        least = footprint.gradients + (options.micro_batch_size or 1) * per_sequence
        offload_grads = machine.has_gpu and least > room
    if not (offload_grads and machine.has_gpu):
        room -= footprint.gradients

    micro_batch_size = options.micro_batch_size or _even_share(
        _rank_batch_size(machine, options), limit=max(min(most_sequences, room // per_sequence), 1)
    )
    room -= micro_batch_size * per_sequence

    tier, device_budget = _choose_storage(machine, movable_state, max(room, 0), options)
    return Placement(
        tier=tier,
        device_budget=device_budget,
        overlap=options.overlap or _choose_overlap(machine, tier, options),
        offload_grads=offload_grads,
        micro_batch_size=micro_batch_size,
        activation_checkpointing=checkpointing,
    )


def resident_bytes(footprint: Footprint, placement: Placement) -> tuple[int, int]:
    """Weights, gradients and state on the device and on the host: a floor, not an estimate."""
    state_on_device = footprint.state
    if placement.tier is Tier.CPU:
        state_on_device = min(placement.device_budget, footprint.state)
    grads_on_device = 0 if placement.offload_grads else footprint.gradients
    on_device = footprint.weights + grads_on_device + state_on_device
    return on_device, footprint.weights + footprint.gradients + footprint.state - on_device


def require_gpu_memory(machine: Machine, footprint: Footprint, placement: Placement) -> None:
    on_device, _ = resident_bytes(footprint, placement)
    if on_device <= machine.free_bytes:
        return
    free = f"the GPU has {format_bytes(machine.free_bytes)} free"
    if footprint.weights > machine.free_bytes:
        raise MemoryError(f"the weights alone need {format_bytes(footprint.weights)}, but {free}")
    raise MemoryError(
        f"this placement needs {format_bytes(on_device)} on the device, but {free}: "
        "use --tier cpu, a lower --device-budget or --offload-grads"
    )


def _room_beside_weights(machine: Machine, footprint: Footprint) -> int:
    return int(machine.free_bytes * _USABLE_SHARE) - footprint.weights - footprint.buffers


def _rank_batch_size(machine: Machine, options: Options) -> int:
    return math.ceil(options.batch_size / machine.ranks)


def _wanted_sequences(machine: Machine, seq_len: int, options: Options) -> int:
    """The micro-batch to run if memory allows."""
    full_speed_tokens = _GPU_MICRO_BATCH_TOKENS if machine.has_gpu else _CPU_MICRO_BATCH_TOKENS
    wanted = options.micro_batch_size or max(full_speed_tokens // seq_len, 1)
    return min(wanted, _rank_batch_size(machine, options))


def _even_share(batch_size: int, limit: int) -> int:
    """The smallest micro-batch that takes no more forward passes than `limit` would."""
    return math.ceil(batch_size / math.ceil(batch_size / limit))


def _choose_storage(machine: Machine, state: int, room: int, options: Options) -> tuple[Tier, int]:
    if options.device_budget is not None:
        try:
            return Tier.CPU, parse_bytes(options.device_budget)
        except ValueError as error:
            raise ValueError(f"--device-budget: {error}") from error
    if options.tier is not None:
        return options.tier, 0
    if not machine.has_gpu or state <= room:
        return Tier.DEVICE, 0
    return Tier.CPU, room


def _choose_overlap(machine: Machine, tier: Tier, options: Options) -> Overlap:
    if not machine.has_gpu or tier is Tier.DEVICE:
        return Overlap.NONE  # There is no transfer to hide.
    return Overlap.FORWARD if options.max_grad_norm else Overlap.BACKWARD
