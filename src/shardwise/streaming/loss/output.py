"""What a model returns for `return_log_probs=True`. Importing this imports transformers."""

from dataclasses import dataclass

from torch import Tensor
from transformers.utils.generic import ModelOutput


@dataclass
class LogProbsOutput(ModelOutput):
    """The log-probabilities of a batch's targets.

    Args:
        log_probs: In fp32, and of the labels' shape. Each is the log-probability that the model
            gives, at that position, to the next label. It is 0 where there is no target.
        aux_loss: The routers' auxiliary loss, if the model was asked for it.
        router_logits: Each router's logits, if the model was asked for them.
    """

    log_probs: Tensor | None = None
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None
