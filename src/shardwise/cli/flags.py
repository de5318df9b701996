"""The flags that `finetune` and `plan` share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.extras import require
from shardwise.plan import request


def automatic(text: str, default: str = "chosen for the machine", **settings: Any) -> Any:
    """Return an option whose default is chosen at run time, and is described by `default`."""
    return typer.Option(help=text, show_default=default, **settings)


Model = Annotated[str, typer.Option(help="A Hugging Face model name, or a model's folder.")]
OptimizerArgs = Annotated[
    str | None,
    typer.Option(help="Keyword arguments for the optimizer, as in topk_ratio=0.05,eps=1e-6."),
]
SeqLen = Annotated[
    int | None, automatic("The maximum number of tokens in a sequence.", "up to 1024")
]
Objective = Annotated[
    request.ObjectiveName,
    typer.Option(
        help="sft: learn to predict the data. dpo: learn to prefer the chosen answer of each pair."
    ),
]
BatchSize = Annotated[
    int,
    typer.Option(help="Sequences, or preference pairs, per optimizer step, summed over all ranks."),
]
MaxGradNorm = Annotated[
    float, typer.Option(help="Clip gradients to this global norm; 0 turns clipping off.")
]
Freeze = Annotated[
    list[str] | None,
    typer.Option(
        help="Do not train the parameters whose names match, as in embed_tokens or "
        "'layers.[0-7]'. Repeat the flag for several patterns.",
        metavar="PATTERN",
    ),
]
TrainOnly = Annotated[
    list[str] | None,
    typer.Option(
        help="Train only the parameters whose names match, as in self_attn or '*norm'. Repeat the "
        "flag for several patterns.",
        metavar="PATTERN",
    ),
]
Stage = Annotated[
    int | None, automatic("The ZeRO stage, from 0 (no sharding) to 3 (sharded weights).")
]
Dtype = Annotated[
    request.Dtype | None,
    automatic("The dtype of the weights and gradients. float16 scales the loss dynamically."),
]
Precision = Annotated[
    request.Precision | None,
    automatic("Store optimizer state in fp32 (exact), or in 8 bits (compact)."),
]
Params = Annotated[
    request.Tier | None,
    automatic("Where weights and gradients are stored: the GPU, host memory or a disk."),
]
Tier = Annotated[
    request.Tier | None,
    automatic("Where optimizer state is stored: the GPU, host memory or a disk."),
]
OffloadDir = Annotated[
    Path | None,
    automatic(
        "A folder on a fast disk, for state and weights that do not fit in memory.", "no disk"
    ),
]
DeviceBudget = Annotated[
    str | None,
    automatic(
        "How much offloaded optimizer state each rank keeps on its GPU, such as 8GiB; with "
        "--params cpu or disk, how much of the blocks' weights and gradients.",
        metavar="SIZE",
    ),
]
HostBudget = Annotated[
    str | None,
    automatic(
        "How much optimizer state each rank keeps in host memory; the rest goes to disk.",
        metavar="SIZE",
    ),
]
Overlap = Annotated[
    request.Overlap | None,
    automatic("Run optimizer updates during the next forward, or from backward on (no clipping)."),
]
OffloadGrads = Annotated[
    bool | None,
    automatic("Move gradients to host memory during backward, and accumulate them there."),
]
MicroBatchSize = Annotated[
    int | None, automatic("Sequences that each rank runs through a block at one time.")
]
ForwardBatchSize = Annotated[
    int | None,
    automatic(
        "Sequences in one call of the model on each rank. With activation checkpointing, each "
        "block runs them all, in micro-batches, before the next block starts."
    ),
]
ActivationCheckpointing = Annotated[
    bool | None, automatic("Recompute activations in the backward pass, to save memory.")
]
OffloadActivations = Annotated[
    bool | None,
    automatic(
        "Keep each block's input in host memory until backward. Implies activation checkpointing."
    ),
]


def require_transformers() -> None:
    require("finetune", "transformers", purpose="this command")
