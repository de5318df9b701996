"""The flags of `shardwise finetune`."""

from pathlib import Path
from typing import Annotated

import typer

from shardwise.cli import flags
from shardwise.cli.flags import automatic
from shardwise.finetune.options import DataFormat, Options
from shardwise.plan.optimizers import OPTIMIZERS


def finetune(
    model: flags.Model,
    data: Annotated[Path, typer.Option(help="Plain text, or JSON Lines with a 'text' field.")],
    out: Annotated[Path, typer.Option(help="The folder for the trained model.")],
    # So that `--resume PATH` reads as one would expect.
    checkpoint: Annotated[Path | None, typer.Argument(hidden=True, metavar="")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model that --out already holds.")
    ] = Options.overwrite,
    save_every: Annotated[
        int | None, automatic("Steps between checkpoints.", "only on SIGTERM or Ctrl-C")
    ] = None,
    keep: Annotated[int | None, automatic("How many checkpoints to keep.", "all")] = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Go on from the newest checkpoint in --out, or a named one."),
    ] = Options.resume,
    resume_from: Annotated[
        Path | None, typer.Option(help="Go on from this checkpoint, in any format.")
    ] = None,
    data_format: Annotated[DataFormat | None, automatic("How to read --data.", "detected")] = None,
    seq_len: flags.SeqLen = None,
    held_out: Annotated[
        float | None,
        automatic("Share of the data kept for evaluation.", "up to 0.05"),
    ] = None,
    optimizer: Annotated[
        str, typer.Option(help=f"One of {', '.join(OPTIMIZERS)}.")
    ] = Options.optimizer,
    optimizer_args: flags.OptimizerArgs = None,
    steps: Annotated[int | None, automatic("Optimizer steps.", "one pass over the data")] = None,
    batch_size: flags.BatchSize = Options.batch_size,
    lr: Annotated[float | None, automatic("Peak learning rate.", "2e-5; 1e-6 for zeroflow")] = None,
    warmup_steps: Annotated[int | None, automatic("Steps of linear warm-up.", "a tenth")] = None,
    weight_decay: Annotated[
        float, typer.Option(help="For matrices; biases and norms get none.")
    ] = Options.weight_decay,
    max_grad_norm: flags.MaxGradNorm = Options.max_grad_norm,
    seed: Annotated[int, typer.Option(help="Seeds the data order and dropout.")] = Options.seed,
    stage: flags.Stage = None,
    dtype: flags.Dtype = None,
    precision: flags.Precision = None,
    params: flags.Params = None,
    tier: flags.Tier = None,
    offload_dir: flags.OffloadDir = None,
    device_budget: flags.DeviceBudget = None,
    host_budget: flags.HostBudget = None,
    overlap: flags.Overlap = None,
    offload_grads: flags.OffloadGrads = None,
    micro_batch_size: flags.MicroBatchSize = None,
    activation_checkpointing: flags.ActivationCheckpointing = None,
) -> None:
    """Fine-tune every weight of a causal language model, alone or under torchrun."""
    if checkpoint is not None:
        if not resume or resume_from:
            raise typer.BadParameter(f"unexpected argument {checkpoint}")
        resume, resume_from = False, checkpoint
    del checkpoint
    options = Options(**locals())  # Each flag is named after its field.
    flags.require_transformers()

    from shardwise.cli.display import open_display
    from shardwise.finetune.run import run
    from shardwise.finetune.signals import Stopped

    try:
        with open_display() as display:
            run(options, display)
    except Stopped as stop:
        raise typer.Exit(stop.exit_status) from None
