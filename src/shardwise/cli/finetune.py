"""The flags of `shardwise finetune`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.cli import flags
from shardwise.cli.config_file import read_defaults
from shardwise.cli.flags import automatic
from shardwise.finetune.deepspeed import with_deepspeed_config
from shardwise.finetune.options import (
    ALTERNATIVES,
    DataFormat,
    LrSchedule,
    Options,
    Packing,
    TrackerName,
)
from shardwise.optim.registry import NAMED_OPTIMIZERS


def finetune(
    context: typer.Context,
    model: flags.Model,
    data: Annotated[
        list[Path],
        typer.Option(
            help="A text, JSON, CSV or Parquet file, a folder of them, or a data set on the Hub. "
            "Repeat the flag to read several."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="The folder for the trained model, its metrics and its checkpoints."),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            help="A YAML file of options. Flags on the command line override it.",
            is_eager=True,
            callback=read_defaults,
        ),
    ] = None,
    deepspeed: Annotated[
        Path | None,
        typer.Option(
            help="A DeepSpeed ds_config.json to read settings from. Other options override it."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print examples as the model will see them, and stop.")
    ] = Options.dry_run,
    show: Annotated[int, typer.Option(help="How many examples --dry-run prints.")] = Options.show,
    # `--resume` takes no value, so this hidden argument receives the PATH of `--resume PATH`.
    checkpoint: Annotated[Path | None, typer.Argument(hidden=True, metavar="")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model that --out already holds.")
    ] = Options.overwrite,
    save_every: Annotated[
        int | None,
        automatic(
            "Save a checkpoint every this many steps; 0 saves only on SIGTERM or Ctrl-C.",
            "by time, at most every 5 minutes",
        ),
    ] = None,
    keep: Annotated[
        int | None,
        automatic("Keep only this many of the newest checkpoints.", "all; of timed ones, 1"),
    ] = None,
    keep_best: Annotated[
        bool,
        typer.Option(help="Write the model with the lowest held-out loss, instead of the last."),
    ] = Options.keep_best,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Resume from the newest checkpoint in --out, or with --resume PATH from that one.",
        ),
    ] = Options.resume,
    resume_from: Annotated[
        Path | None,
        typer.Option(help="Resume from this checkpoint, which may be another program's."),
    ] = None,
    data_format: Annotated[
        DataFormat | None, automatic("The file format of --data.", "detected")
    ] = None,
    split: Annotated[
        str | None,
        automatic("The split to train on, if --data is a folder or a data set.", "train"),
    ] = None,
    columns: Annotated[
        list[str] | None,
        automatic(
            "Map the data's column names to known ones, as in prompt=Q,completion=A.", "detected"
        ),
    ] = None,
    chat_template: Annotated[
        Path | None, automatic("A Jinja file with the template that formats chats.", "the model's")
    ] = None,
    packing: Annotated[
        Packing,
        typer.Option(
            help="isolated: pack examples, masking attention between them. "
            "joined: pack text unmasked. none: no packing."
        ),
    ] = Options.packing,
    cache_dir: Annotated[
        Path | None,
        automatic("The folder where tokenized data is cached.", "~/.cache/shardwise/tokens"),
    ] = None,
    seq_len: Annotated[
        int | None,
        automatic(
            "The maximum number of tokens in a sequence.",
            "1024, or what the longest example needs if that fits",
        ),
    ] = None,
    held_out: Annotated[
        float | None,
        automatic(
            "The fraction of the data, sampled at random, to use for evaluation; 0 for none.",
            "up to 0.05",
        ),
    ] = None,
    eval_data: Annotated[
        list[Path] | None,
        typer.Option(
            help="Data to evaluate on, in place of --held-out. It is read as --data is. "
            "Repeat the flag to read several."
        ),
    ] = None,
    eval_split: Annotated[
        str | None,
        typer.Option(help="The split to evaluate on: of --eval-data if given, else of --data."),
    ] = None,
    eval_every: Annotated[
        int | None,
        automatic(
            "Compute the held-out loss every this many steps.",
            "only before and after training; with --keep-best, a tenth of the steps",
        ),
    ] = None,
    charts: Annotated[
        bool | None,
        automatic("Write metrics.png and TensorBoard logs.", "each whose library is installed"),
    ] = None,
    report_to: Annotated[
        list[TrackerName] | None,
        typer.Option(
            help="Send the options and metrics to Weights & Biases (wandb) or MLflow (mlflow). "
            "Repeat the flag for both.",
            metavar="NAME",
        ),
    ] = None,
    sample_tokens: Annotated[
        int,
        typer.Option(
            help="Tokens of sample text to generate before and after training; 0 for none."
        ),
    ] = Options.sample_tokens,
    sample_prompt: Annotated[
        str | None, automatic("The prompt for the generated samples.", "from the data")
    ] = None,
    optimizer: Annotated[
        str, typer.Option(help=f"The optimizer: one of {', '.join(NAMED_OPTIMIZERS)}.")
    ] = Options.optimizer,
    optimizer_args: flags.OptimizerArgs = None,
    objective: flags.Objective = Options.objective,
    beta: Annotated[
        float | None,
        automatic("How closely --objective dpo holds the model to its starting weights.", "0.1"),
    ] = None,
    router_aux_loss: Annotated[
        float | None,
        automatic(
            "The weight of a mixture of experts' load-balancing loss; 0 for none.",
            "as the model's config asks",
        ),
    ] = None,
    steps: Annotated[
        int | None, automatic("The number of optimizer steps to train for.", "one epoch")
    ] = None,
    epochs: Annotated[
        float | None,
        automatic("Passes over the data to train for, such as 3 or 0.5, in place of --steps.", "1"),
    ] = None,
    batch_size: flags.BatchSize = Options.batch_size,
    lr: Annotated[
        float | None,
        automatic(
            "Peak learning rate.", "2e-5; 1e-6 for zeroflow; a twentieth with --objective dpo"
        ),
    ] = None,
    lr_schedule: Annotated[
        LrSchedule | None,
        automatic(
            f"The learning rate schedule, as in transformers: one of {', '.join(LrSchedule)}.",
            "cosine, with a warm-up that starts above zero",
            metavar="NAME",
        ),
    ] = None,
    warmup_steps: Annotated[
        int | None, automatic("Steps of linear learning rate warm-up.", "a tenth of the steps")
    ] = None,
    weight_decay: Annotated[
        float,
        typer.Option(
            help="Weight decay. Biases and norm weights get none without --decay-vectors."
        ),
    ] = Options.weight_decay,
    decay_vectors: Annotated[
        bool, typer.Option(help="Apply weight decay to biases and norm weights too.")
    ] = Options.decay_vectors,
    max_grad_norm: flags.MaxGradNorm = Options.max_grad_norm,
    seed: Annotated[
        int, typer.Option(help="The random seed for the data order and for dropout.")
    ] = Options.seed,
    freeze: flags.Freeze = None,
    train_only: flags.TrainOnly = None,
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
    forward_batch_size: flags.ForwardBatchSize = None,
    activation_checkpointing: flags.ActivationCheckpointing = None,
    offload_activations: flags.OffloadActivations = None,
) -> None:
    """Fine-tune every weight of a causal language model, in one process or under torchrun."""
    options = _resolve_options(context, locals())
    flags.require_transformers()

    from shardwise.cli.display import open_display
    from shardwise.finetune.run import run
    from shardwise.finetune.signals import Stopped

    try:
        with open_display() as display:
            run(options, display)
    except Stopped as stop:
        raise typer.Exit(stop.exit_status) from None


def _resolve_options(context: typer.Context, values: dict[str, Any]) -> Options:
    """Build the options. Flags override the YAML file, and both override the DeepSpeed config."""
    sources = {name: context.get_parameter_source(name) for name in values}
    given = {
        name: values[name]
        for name, source in sources.items()
        if source is not None and source.name != "DEFAULT" and name != "config"
    }
    from_file = {
        name for name, source in sources.items() if source and source.name == "DEFAULT_MAP"
    }
    for names in ALTERNATIVES:
        if (given.keys() - from_file).intersection(names):
            given = {name: given[name] for name in given.keys() - from_file.intersection(names)}
    if checkpoint := given.pop("checkpoint", None):
        if not given.pop("resume", False) or "resume_from" in given:
            raise typer.BadParameter(f"unexpected argument {checkpoint}")
        given["resume_from"] = checkpoint
    if "out" not in given and not given.get("dry_run"):
        raise typer.BadParameter("a folder is needed, except with --dry-run", param_hint="'--out'")
    # A dry run writes nothing, and without --out it must leave no folder out of the data.
    given.setdefault("out", Path(os.devnull))
    for name in given.keys() & {"data", "eval_data", "report_to", "freeze", "train_only"}:
        given[name] = tuple(given[name])
    if "columns" in given:
        given["columns"] = ",".join(given["columns"])
    return Options(**(with_deepspeed_config(given) if "deepspeed" in given else given))
