"""One fine-tuning run, from options to a saved model."""

import time
from typing import Any

import torch
from transformers import PreTrainedModel

from shardwise.finetune.job import Job, prepare_job
from shardwise.finetune.loop import build_optimizer, held_out_loss, train
from shardwise.finetune.options import Options
from shardwise.finetune.output import staged_output
from shardwise.finetune.pretrained import enable_activation_checkpointing
from shardwise.finetune.progress import Reporter
from shardwise.finetune.summary import describe, summarize


def run(options: Options, reporter: Reporter) -> None:
    job = prepare_job(options)
    for topic, text in describe(job).items():
        reporter.note(topic, text)

    torch.manual_seed(options.seed)
    try:
        model = job.pretrained.load(job.dtype, job.machine.device)
        results = _train_and_evaluate(model, job, reporter)
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            "the GPU ran out of memory: lower --micro-batch-size, --seq-len or --device-budget, "
            "or pass --activation-checkpointing, --tier cpu or --offload-grads"
        ) from error

    with staged_output(options, summarize(job) | results) as folder:
        model.save_pretrained(folder)
        job.pretrained.tokenizer.save_pretrained(folder)
    reporter.note("saved", str(options.out))


def _train_and_evaluate(model: PreTrainedModel, job: Job, reporter: Reporter) -> dict[str, Any]:
    if job.placement.activation_checkpointing:
        enable_activation_checkpointing(model)
    optimizer = build_optimizer(model, job)

    before = after = None
    if job.corpus.held_out:
        before = held_out_loss(model, job)
        reporter.note("held-out", f"loss {before:.4f} before training")

    started = time.perf_counter()
    losses = []
    for report in train(model, optimizer, job):
        losses.append(report.loss)
        reporter.step(report)
    seconds = time.perf_counter() - started

    if before is not None:
        after = held_out_loss(model, job)
        verdict = "" if after < before else "; it did not fall, so try a lower --lr or more data"
        reporter.note("held-out", f"loss {before:.4f} -> {after:.4f}{verdict}")
    return {
        "held_out_loss_before": before,
        "held_out_loss_after": after,
        "train_seconds": seconds,
        "state_bytes": report.state_bytes,
        "peak_bytes": report.peak_bytes,
        "train_losses": losses,
    }
