"""One fine-tuning run, from options to a saved model. Every rank runs all of it."""

import os
import time
from dataclasses import asdict

import torch

import shardwise as sw
from shardwise.finetune.checkpoints import checkpoint_path, tidy_checkpoints
from shardwise.finetune.job import Job, prepare_job
from shardwise.finetune.loop import Trainer
from shardwise.finetune.options import Options
from shardwise.finetune.output import staged_output
from shardwise.finetune.progress import Reporter
from shardwise.finetune.recipe import History, history_from, to_extra
from shardwise.finetune.signals import Stopped, StopRequest, deferring_signals
from shardwise.finetune.summary import describe, summarize
from shardwise.parallel.launch import join_processes, thread_share
from shardwise.parallel.ranks import on_every_rank, on_first_rank
from shardwise.plan.machine import peak_memory


def run(options: Options, reporter: Reporter) -> None:
    """Raises `Stopped` after a signal, once the run is saved."""
    _join_ranks()
    job = prepare_job(options)
    for topic, text in describe(job).items():
        reporter.note(topic, text)
    try:
        _Run(job, reporter).complete()
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            "the GPU ran out of memory: lower --micro-batch-size, --seq-len or --device-budget, "
            "or pass --activation-checkpointing, --tier cpu, --offload-grads, --params cpu or, "
            "with several GPUs, --stage 3"
        ) from error


def _join_ranks() -> None:
    """Under a launcher, take this rank's GPU and its share of the cores."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        join_processes()
        if threads := thread_share():
            torch.set_num_threads(threads)


class _Run:
    def __init__(self, job: Job, reporter: Reporter) -> None:
        self._job, self._reporter = job, reporter
        self._trainer = Trainer(job, reporter)
        self._history = History()
        self._request = StopRequest()
        self._checkpointed_step = 0

    def complete(self) -> None:
        self._begin()
        with deferring_signals(self._reporter) as self._request:
            try:
                self._train()
                held_out_loss = self._evaluate_again()
            except Stopped as stop:
                self._save_checkpoint()
                self._say_how_to_resume(stop)
                raise
            self._write_model(held_out_loss)

    def _begin(self) -> None:
        job = self._job
        if job.start:
            self._trainer.load(job.start)
            self._history = history_from(job.start)
        if job.corpus.held_out and self._history.held_out_loss_before is None:
            before = self._history.held_out_loss_before = self._trainer.held_out_loss()
            self._reporter.note("held-out", f"loss {before:.4f} before training")
        if job.start and checkpoint_path(job.options.out, self._history.step) == job.start.path:
            self._checkpointed_step = self._history.step
        on_first_rank(lambda: tidy_checkpoints(job.options.out, keep=None), OSError)

    def _train(self) -> None:
        history, save_every = self._history, self._job.options.save_every
        started = time.perf_counter() - history.train_seconds
        for report in self._trainer.train(history.step):
            history.train_losses.append(report.loss)
            history.train_seconds = time.perf_counter() - started
            self._reporter.step(report)
            if save_every and report.step % save_every == 0:
                self._save_checkpoint()
            self._stop_if_asked()
        self._trainer.optimizer.flush()
        self._trainer.require_finite_weights()

    def _evaluate_again(self) -> float | None:
        before = self._history.held_out_loss_before
        if before is None:
            return None
        after = self._trainer.held_out_loss(after_batch=self._stop_if_asked)
        verdict = "" if after < before else "; it did not fall, so try a lower --lr or more data"
        self._reporter.note("held-out", f"loss {before:.4f} -> {after:.4f}{verdict}")
        return after

    def _stop_if_asked(self) -> None:
        # A signal may reach just one rank, or each at a different moment.
        for cause in on_every_rank(lambda: self._request.cause):
            if cause:
                raise Stopped(cause)

    def _save_checkpoint(self) -> None:
        trainer, options, step = self._trainer, self._job.options, self._history.step
        if step == self._checkpointed_step:
            return
        trainer.require_finite_weights()  # or --keep would trade a good checkpoint for a bad one
        path = checkpoint_path(options.out, step)
        extra = on_first_rank(lambda: to_extra(self._job.recipe, self._history))  # Clocks differ.
        sw.save(path, trainer.model, trainer.optimizer, extra)
        self._checkpointed_step = step
        on_first_rank(lambda: tidy_checkpoints(options.out, options.keep), OSError)
        self._reporter.note("saved", str(path))

    def _say_how_to_resume(self, stop: Stopped) -> None:
        instead = " in place of --resume-from" if self._job.options.resume_from else ""
        text = (
            f"by {stop.cause.name} after step {self._history.step} of {self._job.schedule.steps}: "
            f"to go on, run the same command with --resume{instead}"
        )
        # The others wait for this, because torchrun ends every rank as soon as one has left.
        on_first_rank(lambda: self._reporter.note("stopped", text))

    def _write_model(self, held_out_loss: float | None) -> None:
        job = self._job
        results = {
            "state_bytes": self._trainer.optimizer.memory(),
            "peak_bytes": peak_memory(job.machine.device),
            "held_out_loss_after": held_out_loss,
            **asdict(self._history),
        }
        with staged_output(job.options, summarize(job) | results) as folder:
            sw.export(folder, self._trainer.model)
            on_first_rank(lambda: job.pretrained.tokenizer.save_pretrained(folder), OSError)
        self._reporter.note("saved", str(job.options.out))
