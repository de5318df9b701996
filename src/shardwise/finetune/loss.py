"""Compute cross-entropy one slice of the vocabulary at a time, never holding all the logits.

Slicing the vocabulary instead of the tokens makes each row of the head's gradient the result of one
matmul. No second buffer is needed to accumulate it, and autograd gets one gradient per parameter.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from shardwise.finetune.data.batches import IGNORE_INDEX
from shardwise.parallel.structure import unwrap
from shardwise.plan.memory import LOSS_CHUNK_LOGITS

#: An element-wise function that a model applies to its head's output, such as a soft cap.
LogitsTransform = Callable[[Tensor], Tensor]

_PROBE_TOKENS = 2
_PROBE_MAGNITUDE = 200.0  # Large enough to saturate any soft cap.


class Loss:
    """Computes a causal language model's cross-entropy, summed over the target tokens.

    The constructor runs a forward pass, so every rank must call it.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        root: Any = unwrap(model)
        self._root, self._head = root, root.get_output_embeddings()
        self._transform = self._find_transform(device)

    @property
    def is_chunked(self) -> bool:
        """Whether the loss can be computed in slices for this model."""
        return self._transform is not None

    def __call__(self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        targets = targets.flatten()
        # A small batch keeps all its logits, which saves recomputing them in backward.
        if (
            self._transform is None
            or len(targets) * self._head.out_features <= LOSS_CHUNK_LOGITS // 2
        ):
            logits = self._forward(inputs, positions).logits.flatten(0, 1).float()
            return cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum")
        seen = []

        def take_hidden(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            seen.append(arguments[0].flatten(0, 1))
            return arguments[0][:1, :1].detach()  # The model's own logits go unused.

        def give_loss(*_: object) -> Tensor:
            head = self._head
            arguments: Any = seen.pop(), head.weight, head.bias, targets, self._transform
            if not torch.is_grad_enabled():  # Plain ops support forward-mode AD.
                return _loss_and_logsumexp(*arguments)[0]
            loss: Tensor = _ChunkedLoss.apply(*arguments)
            return loss

        # Compute the loss inside the model's forward, where FSDP2 has the head all-gathered, and
        # where FSDP2 and DDP see the loss as the model's output.
        with (
            self._head.register_forward_pre_hook(take_hidden),
            self._root.register_forward_hook(give_loss, prepend=True),
        ):
            loss: Tensor = self._forward(inputs, positions)
        return loss

    def _forward(self, inputs: Tensor, positions: Tensor | None = None) -> Any:
        """Run the model. Given positions and no mask, transformers isolates packed examples."""
        keywords = {} if positions is None else {"position_ids": positions}
        return self._model(input_ids=inputs, use_cache=False, **keywords)

    @torch.no_grad()
    def _find_transform(self, device: torch.device) -> LogitsTransform | None:
        """Find the function that the model applies to its head's output; None if it is unknown.

        A trial forward pass replaces the head's output with known values, and each candidate
        function is compared with the logits that the model returns.
        """
        if type(self._head) is not nn.Linear:
            return None
        probes = []

        def replace_logits(_: nn.Module, __: object, output: Tensor) -> Tensor:
            ramp = torch.linspace(
                -_PROBE_MAGNITUDE, _PROBE_MAGNITUDE, output.numel(), device=device
            )
            probes.append(ramp.to(output.dtype).view(output.shape))
            return probes[-1].clone()

        with self._head.register_forward_hook(replace_logits):
            inputs = torch.zeros(1, _PROBE_TOKENS, dtype=torch.long, device=device)
            logits = self._forward(inputs).logits
        if len(probes) != 1 or probes[0].shape[:-1] != inputs.shape:
            return None
        candidates = _candidates(self._root.config.get_text_config(), logits.dtype)
        return next((each for each in candidates if torch.equal(each(probes[0]), logits)), None)


@dataclass(frozen=True)
class _ScaleOrSoftCap:
    dtype: torch.dtype
    divisor: float | None = None
    has_tanh: bool = False
    factor: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.to(self.dtype)
        logits = logits if self.divisor is None else logits / self.divisor
        logits = logits.tanh() if self.has_tanh else logits
        return logits if self.factor is None else logits * self.factor


def _candidates(config: Any, dtype: torch.dtype) -> Iterator[LogitsTransform]:
    """Yield the identity, then a scale and a soft cap for each number in the config.

    Every number is tried because each model family has its own name for this setting.
    """
    yield _ScaleOrSoftCap(dtype)
    for value in config.to_dict().values():
        if type(value) in (int, float) and value > 0:
            yield _ScaleOrSoftCap(dtype, factor=value)
            yield _ScaleOrSoftCap(dtype, divisor=value)
            yield _ScaleOrSoftCap(dtype, divisor=value, has_tanh=True, factor=value)


def _vocab_slices(hidden: Tensor, weight: Tensor) -> list[slice]:
    # A multiple of 64 keeps a GPU's matmuls on their fast path.
    width = max(LOSS_CHUNK_LOGITS // len(hidden) // 64, 1) * 64
    return [slice(at, min(at + width, len(weight))) for at in range(0, len(weight), width)]


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab: slice) -> Tensor:
    return linear(hidden, weight[vocab], None if bias is None else bias[vocab])


def _locate(targets: Tensor, vocab: slice) -> tuple[Tensor, Tensor]:
    """Return each target's column in a slice of the vocabulary, and whether it is in the slice."""
    columns = (targets - vocab.start).clamp(0, vocab.stop - vocab.start - 1)
    return columns[:, None], (columns + vocab.start == targets)[:, None]


def _loss_and_logsumexp(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitsTransform
) -> tuple[Tensor, Tensor]:
    logsumexp = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
    target_logits = torch.zeros_like(logsumexp)
    for vocab in _vocab_slices(hidden, weight):
        logits = transform(_project(hidden, weight, bias, vocab)).float()
        logsumexp = torch.logaddexp(logsumexp, logits.logsumexp(1, keepdim=True))
        columns, in_slice = _locate(targets, vocab)
        target_logits = torch.where(in_slice, logits.gather(1, columns), target_logits)
        del logits
    return torch.where(
        targets[:, None] == IGNORE_INDEX, 0, logsumexp - target_logits
    ).sum(), logsumexp


class _ChunkedLoss(torch.autograd.Function):
    """The sliced cross-entropy, whose backward recomputes each slice of the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitsTransform,
    ) -> Tensor:
        loss, logsumexp = _loss_and_logsumexp(hidden, weight, bias, targets, transform)
        ctx.save_for_backward(hidden, weight, bias, targets, logsumexp)
        ctx.transform = transform
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, logsumexp = ctx.saved_tensors
        token_weights = torch.where(targets[:, None] == IGNORE_INDEX, 0, grad_loss)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight)
        grad_bias = None if bias is None else torch.empty_like(bias)
        for vocab in _vocab_slices(hidden, weight):
            raw = _project(hidden, weight, bias, vocab).requires_grad_()
            with torch.enable_grad():
                logits = ctx.transform(raw).float()
            grad = (logits - logsumexp).exp_()
            columns, in_slice = _locate(targets, vocab)
            grad.scatter_add_(1, columns, -in_slice.float()).mul_(token_weights)
            (grad,) = torch.autograd.grad(logits, raw, grad)
            del raw, logits
            grad_hidden += grad @ weight[vocab]
            torch.mm(grad.T, hidden, out=grad_weight[vocab])
            if grad_bias is not None:
                grad_bias[vocab] = grad.sum(0)
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, None, None
