"""The flags of `shardwise finetune`."""

import importlib.util
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.finetune.options import DataFormat, Dtype, OptimizerName, Options, Overlap, Tier


def _automatic(text: str, default: str = "chosen for the machine", **settings: Any) -> Any:
    return typer.Option(help=text, show_default=default, **settings)


def finetune(
    model: Annotated[str, typer.Option(help="A Hugging Face model name, or a model's folder.")],
    data: Annotated[Path, typer.Option(help="Plain text, or JSON Lines with a 'text' field.")],
    out: Annotated[Path, typer.Option(help="The folder for the trained model.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model that --out already holds.")
    ] = Options.overwrite,
    save_every: Annotated[
        int | None, _automatic("Steps between checkpoints.", "only on SIGTERM or Ctrl-C")
    ] = None,
    keep: Annotated[int | None, _automatic("How many checkpoints to keep.", "all")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the newest checkpoint in --out.")
    ] = Options.resume,
    resume_from: Annotated[
        Path | None, typer.Option(help="Go on from this checkpoint folder.")
    ] = None,
    data_format: Annotated[DataFormat | None, _automatic("How to read --data.", "detected")] = None,
    seq_len: Annotated[int | None, _automatic("Tokens in a sequence.", "up to 1024")] = None,
    held_out: Annotated[
        float | None,
        _automatic("Share of the data kept for evaluation.", "up to 0.05"),
    ] = None,
    optimizer: Annotated[OptimizerName, typer.Option(help="The algorithm.")] = Options.optimizer,
    steps: Annotated[int | None, _automatic("Optimizer steps.", "one pass over the data")] = None,
    batch_size: Annotated[
        int, typer.Option(help="Sequences in an optimizer step, over all ranks.")
    ] = Options.batch_size,
    lr: Annotated[float, typer.Option(help="Peak learning rate.")] = Options.lr,
    warmup_steps: Annotated[int | None, _automatic("Steps of linear warm-up.", "a tenth")] = None,
    weight_decay: Annotated[
        float, typer.Option(help="For matrices; biases and norms get none.")
    ] = Options.weight_decay,
    max_grad_norm: Annotated[
        float, typer.Option(help="Clip gradients to this norm; 0 turns clipping off.")
    ] = Options.max_grad_norm,
    seed: Annotated[int, typer.Option(help="Seeds the data order and dropout.")] = Options.seed,
    stage: Annotated[int | None, _automatic("ZeRO stage, 0 to 3.")] = None,
    dtype: Annotated[Dtype | None, _automatic("Of weights and gradients.")] = None,
    tier: Annotated[Tier | None, _automatic("Where optimizer state lives.")] = None,
    device_budget: Annotated[
        str | None, _automatic("State kept on the device, such as 8GiB.", metavar="SIZE")
    ] = None,
    overlap: Annotated[Overlap | None, _automatic("The pass that updates run beside.")] = None,
    offload_grads: Annotated[bool | None, _automatic("Keep gradients on the host.")] = None,
    micro_batch_size: Annotated[int | None, _automatic("Sequences in a forward pass.")] = None,
    activation_checkpointing: Annotated[
        bool | None, _automatic("Recompute activations in the backward pass.")
    ] = None,
) -> None:
    """Fine-tune every weight of a causal language model, alone or under torchrun."""
    options = Options(**locals())  # Each flag is named after its field.
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(
            "this command needs the finetune extra: "
            "run pip install '.[finetune]' in the shardwise checkout"
        )

    from shardwise.cli.display import open_display
    from shardwise.finetune.run import run
    from shardwise.finetune.signals import Stopped

    try:
        with open_display() as display:
            run(options, display)
    except Stopped as stop:
        raise typer.Exit(stop.exit_status) from None
