"""Cross-entropy a slice of the vocabulary at a time, so that the logits never exist whole.

Slicing the vocabulary, and not the tokens, gives each row of the head's gradient from one product:
there is no second copy to add up in, and autograd gets one gradient for each parameter.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from shardwise.finetune.data.batches import NO_TARGET
from shardwise.parallel.structure import unwrap
from shardwise.plan.memory import LOSS_CHUNK_LOGITS

#: What a model does to its head's output, element by element.
Finish = Callable[[Tensor], Tensor]

_PROBE_TOKENS = 2
_PROBE_REACH = 200.0  # Far enough for any soft cap to show.


class Loss:
    """A model's summed loss. Building one runs a forward, so every rank must."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        root: Any = unwrap(model)
        self._root, self._head = root, root.get_output_embeddings()
        self._finish = self._find_finish(device)

    @property
    def is_chunked(self) -> bool:
        return self._finish is not None

    @torch.no_grad()
    def can_isolate(self, device: torch.device) -> bool:
        """Whether a segment whose positions start again from 0 sees nothing of the one before."""
        if "position_ids" not in inspect.signature(self._root.forward).parameters:
            return False
        positions = torch.tensor([[0, 1, 2, 0, 1, 2]], device=device)
        first, second = (
            self._forward(torch.tensor([[*before, 7, 8, 9]], device=device), positions).logits
            for before in ((1, 2, 3), (4, 5, 6))
        )
        return torch.allclose(first[:, 3:], second[:, 3:], rtol=1e-6, atol=1e-6)

    def __call__(self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        targets = targets.flatten()
        # So few logits need not be computed twice.
        if self._finish is None or len(targets) * self._head.out_features <= LOSS_CHUNK_LOGITS // 2:
            logits = self._forward(inputs, positions).logits.flatten(0, 1).float()
            return cross_entropy(logits, targets, ignore_index=NO_TARGET, reduction="sum")
        seen = []

        def take_hidden(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            seen.append(arguments[0].flatten(0, 1))
            return arguments[0][:1, :1].detach()  # The model's own logits go unused.

        def give_loss(*_: object) -> Tensor:
            head = self._head
            arguments: Any = seen.pop(), head.weight, head.bias, targets, self._finish
            if not torch.is_grad_enabled():  # This way has a forward-mode derivative.
                return _loss_and_log_total(*arguments)[0]
            loss: Tensor = _ChunkedLoss.apply(*arguments)
            return loss

        # Inside the forward, FSDP2 has the head gathered, and it and DDP see the loss as output.
        with (
            self._head.register_forward_pre_hook(take_hidden),
            self._root.register_forward_hook(give_loss, prepend=True),
        ):
            loss: Tensor = self._forward(inputs, positions)
        return loss

    def _forward(self, inputs: Tensor, positions: Tensor | None = None) -> Any:
        """Given positions and no mask, transformers keeps the segments of a row apart."""
        keywords = {} if positions is None else {"position_ids": positions}
        return self._model(input_ids=inputs, use_cache=False, **keywords)

    @torch.no_grad()
    def _find_finish(self, device: torch.device) -> Finish | None:
        """Put known values in the place of the head's output, and see what the model returns."""
        if type(self._head) is not nn.Linear:
            return None
        probes = []

        def plant(_: nn.Module, __: object, output: Tensor) -> Tensor:
            ramp = torch.linspace(-_PROBE_REACH, _PROBE_REACH, output.numel(), device=device)
            probes.append(ramp.to(output.dtype).view(output.shape))
            return probes[-1].clone()

        with self._head.register_forward_hook(plant):
            inputs = torch.zeros(1, _PROBE_TOKENS, dtype=torch.long, device=device)
            logits = self._forward(inputs).logits
        if len(probes) != 1 or probes[0].shape[:-1] != inputs.shape:
            return None
        candidates = _candidates(self._root.config.get_text_config(), logits.dtype)
        return next((each for each in candidates if torch.equal(each(probes[0]), logits)), None)


@dataclass(frozen=True)
class _Formula:
    dtype: torch.dtype
    divisor: float | None = None
    squashes: bool = False
    factor: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.to(self.dtype)
        logits = logits if self.divisor is None else logits / self.divisor
        logits = logits.tanh() if self.squashes else logits
        return logits if self.factor is None else logits * self.factor


def _candidates(config: Any, dtype: torch.dtype) -> Iterator[Finish]:
    """Nothing, or a scale or soft cap by any number in the config: its name varies."""
    yield _Formula(dtype)
    for value in config.to_dict().values():
        if type(value) in (int, float) and value > 0:
            yield _Formula(dtype, factor=value)
            yield _Formula(dtype, divisor=value)
            yield _Formula(dtype, divisor=value, squashes=True, factor=value)


def _slices(hidden: Tensor, weight: Tensor) -> list[slice]:
    # A multiple of 64 keeps a GPU's products on their fast path.
    width = max(LOSS_CHUNK_LOGITS // len(hidden) // 64, 1) * 64
    return [slice(at, min(at + width, len(weight))) for at in range(0, len(weight), width)]


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, words: slice) -> Tensor:
    return linear(hidden, weight[words], None if bias is None else bias[words])


def _locate(targets: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Each token's column in a slice, and whether its target is there at all."""
    columns = (targets - words.start).clamp(0, words.stop - words.start - 1)
    return columns[:, None], (columns + words.start == targets)[:, None]


def _loss_and_log_total(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, finish: Finish
) -> tuple[Tensor, Tensor]:
    log_total = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
    of_target = torch.zeros_like(log_total)
    for words in _slices(hidden, weight):
        logits = finish(_project(hidden, weight, bias, words)).float()
        log_total = torch.logaddexp(log_total, logits.logsumexp(1, keepdim=True))
        columns, is_here = _locate(targets, words)
        of_target = torch.where(is_here, logits.gather(1, columns), of_target)
        del logits
    return torch.where(targets[:, None] == NO_TARGET, 0, log_total - of_target).sum(), log_total


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        finish: Finish,
    ) -> Tensor:
        loss, log_total = _loss_and_log_total(hidden, weight, bias, targets, finish)
        ctx.save_for_backward(hidden, weight, bias, targets, log_total)
        ctx.finish = finish
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_total = ctx.saved_tensors
        token_weights = torch.where(targets[:, None] == NO_TARGET, 0, grad_loss)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight)
        grad_bias = None if bias is None else torch.empty_like(bias)
        for words in _slices(hidden, weight):
            raw = _project(hidden, weight, bias, words).requires_grad_()
            with torch.enable_grad():
                logits = ctx.finish(raw).float()
            grad = (logits - log_total).exp_()
            columns, is_here = _locate(targets, words)
            grad.scatter_add_(1, columns, -is_here.float()).mul_(token_weights)
            (grad,) = torch.autograd.grad(logits, raw, grad)
            del raw, logits
            grad_hidden += grad @ weight[words]
            torch.mm(grad.T, hidden, out=grad_weight[words])
            if grad_bias is not None:
                grad_bias[words] = grad.sum(0)
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, None, None
