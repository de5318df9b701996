"""Train and evaluate."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch.nn.functional import cross_entropy

import shardwise as sw
from shardwise.finetune.job import Job
from shardwise.finetune.machine import peak_memory
from shardwise.finetune.options import Overlap
from shardwise.finetune.packing import NO_TARGET, Batch
from shardwise.finetune.progress import StepReport

_STEPS_TO_AVERAGE_SPEED_OVER = 10
_OVERLAP_KEYWORD: dict[Overlap, Literal["forward", "backward"] | None] = {
    Overlap.NONE: None,
    Overlap.FORWARD: "forward",
    Overlap.BACKWARD: "backward",
}


def build_optimizer(model: torch.nn.Module, job: Job) -> sw.AdamW:
    options, placement = job.options, job.placement
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return sw.AdamW(
        groups,
        lr=options.lr,
        weight_decay=options.weight_decay,
        max_grad_norm=options.max_grad_norm or None,
        storage=sw.Storage(placement.tier.value, device_budget=placement.device_budget),
        model=model,
        overlap=_OVERLAP_KEYWORD[placement.overlap],
        offload_grads=placement.offload_grads,
    )


def train(model: torch.nn.Module, optimizer: sw.AdamW, job: Job) -> Iterator[StepReport]:
    """Run the schedule, yielding after each step. Weights are current once it is exhausted."""
    model.train()
    steps = job.schedule.steps
    recent: deque[tuple[int, float]] = deque(maxlen=_STEPS_TO_AVERAGE_SPEED_OVER)
    for step in range(steps):
        started = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = job.schedule.lr(step)
        batch = job.corpus.train.batch_for_step(step, job.options.batch_size, job.options.seed)
        loss = _step(model, optimizer, batch, job)
        _require_finite(loss, f"the loss at step {step + 1}")
        if optimizer.grad_norm is not None:
            _require_finite(float(optimizer.grad_norm), f"the gradient norm at step {step + 1}")

        recent.append((batch.token_count, time.perf_counter() - started))
        tokens, seconds = map(sum, zip(*recent, strict=True))
        yield StepReport(
            step=step + 1,
            steps=steps,
            loss=loss,
            tokens_per_second=tokens / seconds,
            seconds_left=(steps - step - 1) * seconds / len(recent),
            state_bytes=optimizer.memory(),
            peak_bytes=peak_memory(job.machine.device),
        )
    optimizer.synchronize()
    # No training loss has seen the last update.
    for name, parameter in model.named_parameters():
        for extreme in parameter.detach().aminmax():
            _require_finite(float(extreme), f"a value of {name}")


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, job: Job) -> float:
    model.eval()
    held_out = job.corpus.held_out
    batches = held_out.batches_in_order(job.placement.micro_batch_size)
    loss = sum(float(_summed_loss(model, batch, job.machine.device)) for batch in batches)
    _require_finite(loss, "the held-out loss")
    return loss / held_out.token_count


def _step(model: torch.nn.Module, optimizer: sw.AdamW, batch: Batch, job: Job) -> float:
    device, token_count = job.machine.device, batch.token_count
    micro_batches = batch.split(job.placement.micro_batch_size)
    total = torch.zeros((), device=device)
    for micro_batch in micro_batches:
        with nullcontext() if micro_batch is micro_batches[-1] else optimizer.accumulate():
            # Every token of the step weighs the same, however the batch is split.
            loss = _summed_loss(model, micro_batch, device) / token_count
            loss.backward()
        total += loss.detach()
    optimizer.step()
    optimizer.zero_grad()
    return float(total)


def _summed_loss(model: torch.nn.Module, batch: Batch, device: torch.device) -> torch.Tensor:
    inputs, targets = batch.inputs.to(device), batch.targets.to(device)
    logits = model(input_ids=inputs, use_cache=False).logits
    return cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=NO_TARGET, reduction="sum"
    )


def _require_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise RuntimeError(
            f"{what} is {value}, so no model was written: "
            "lower --lr, and check that the starting weights are finite"
        )
