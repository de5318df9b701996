"""The flags that `finetune` and `plan` share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.extras import require
from shardwise.plan import request


def automatic(text: str, default: str = "chosen for the machine", **settings: Any) -> Any:
    return typer.Option(help=text, show_default=default, **settings)


Model = Annotated[str, typer.Option(help="A Hugging Face model name, or a model's folder.")]
OptimizerArgs = Annotated[
    str | None, typer.Option(help="The optimizer's own options, as in topk_ratio=0.05,eps=1e-6.")
]
SeqLen = Annotated[int | None, automatic("Tokens in a sequence.", "up to 1024")]
BatchSize = Annotated[int, typer.Option(help="Sequences in an optimizer step, over all ranks.")]
MaxGradNorm = Annotated[
    float, typer.Option(help="Clip gradients to this norm; 0 turns clipping off.")
]
Stage = Annotated[int | None, automatic("ZeRO stage, 0 to 3.")]
Dtype = Annotated[request.Dtype | None, automatic("Of weights and gradients.")]
Precision = Annotated[request.Precision | None, automatic("Optimizer state in fp32, or in 8 bits.")]
Params = Annotated[request.Tier | None, automatic("Where weights and gradients rest.")]
Tier = Annotated[request.Tier | None, automatic("Where optimizer state rests.")]
OffloadDir = Annotated[
    Path | None, automatic("A folder on a fast disk, for what memory cannot hold.", "no disk")
]
DeviceBudget = Annotated[
    str | None, automatic("State that a rank keeps on the device, such as 8GiB.", metavar="SIZE")
]
HostBudget = Annotated[
    str | None, automatic("State that a rank keeps in host memory, not on disk.", metavar="SIZE")
]
Overlap = Annotated[request.Overlap | None, automatic("The pass that updates run beside.")]
OffloadGrads = Annotated[bool | None, automatic("Keep gradients on the host.")]
MicroBatchSize = Annotated[int | None, automatic("Sequences in a forward pass.")]
ActivationCheckpointing = Annotated[
    bool | None, automatic("Recompute activations in the backward pass.")
]


def require_transformers() -> None:
    require("finetune", "transformers", purpose="this command")
