"""Compute each target token's log-probability from a linear head, a tile of logits at a time.

The gradient of the hidden states is a sum over the vocabulary, and that of the head is a sum over
the tokens. One pass over the tiles would hold one of the two whole, in fp32. So the forward, which
takes the tokens in turn, also computes each token's gradient, and the backward only scales it. The
backward takes the vocabulary in turn, and recomputes the logits for the head's gradient alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

#: The most tokens, and the most entries of the vocabulary, in one tile of logits.
TILE_TOKENS = 4096
TILE_VOCABULARY = 8192

_Operation = Literal["mul", "div", "tanh", "to"]


@dataclass(frozen=True)
class LogitsTransform:
    """What a model does to each value of its head's output, such as a scale or a soft cap."""

    steps: tuple[tuple[_Operation, Any], ...] = ()

    def then(self, operation: _Operation, operand: Any = None) -> "LogitsTransform":
        return LogitsTransform((*self.steps, (operation, operand)))

    def __call__(self, raw: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the logits, and a function from their gradient to that of `raw`."""
        logits, dtype, slope, tanh_outputs = raw, raw.dtype, 1.0, []
        for number, (operation, operand) in enumerate(self.steps, start=1):
            if operation == "tanh":
                logits = logits.tanh()
                tanh_outputs.append(logits)
            elif operation == "mul":
                logits, slope = logits * operand, slope * operand
            elif operation == "div":
                logits, slope = logits / operand, slope / operand
            # A last cast to fp32 needs no copy: the softmax widens what it reads.
            elif number < len(self.steps) or operand != _wide(logits.dtype):
                logits = logits.to(operand)

        def backward(grad: Tensor) -> Tensor:
            for output in tanh_outputs:
                grad = torch.ops.aten.tanh_backward(grad.to(output.dtype), output)
            return (grad if slope == 1.0 else grad * slope).to(dtype)

        return logits, backward


def product_dtype(hidden: Tensor) -> torch.dtype:
    """Return the dtype of a linear layer's output for this input, which autocast may set."""
    kind = hidden.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    if is_cast and hidden.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return hidden.dtype


def target_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rows: Tensor,
    targets: Tensor,
    transform: LogitsTransform,
    dtype: torch.dtype,
) -> Tensor:
    """Return the log-softmax of `transform(linear(hidden[rows], weight, bias))` at `targets`.

    Args:
        hidden: Of shape `(tokens, width)`.
        rows: The distinct indices of the tokens to score.
        targets: An index into the vocabulary for each of `rows`.
        dtype: That of the matrix products. The result is at least fp32.
    """
    weight.detach()[:, 0].gather(0, targets)  # raises for a target outside the vocabulary
    is_trained = any(each is not None and each.requires_grad for each in (hidden, weight, bias))
    with torch.autocast(hidden.device.type, enabled=False):
        if is_trained and torch.is_grad_enabled():
            log_probs: Tensor = _TiledLogProbs.apply(
                hidden, weight, bias, rows, targets, transform, dtype
            )
            return log_probs
        # Plain operators support forward-mode AD.
        return _forward(_Head(weight, bias, transform, dtype), hidden, rows, targets, None)[0]


class _Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    transform: LogitsTransform
    dtype: torch.dtype

    def part(self, vocabulary: slice) -> tuple[Tensor, Tensor | None]:
        """Return the weight and the bias of a part of the vocabulary, ready for a product."""
        bias = None if self.bias is None else self.bias[vocabulary].to(self.dtype)
        return self.weight[vocabulary].to(self.dtype), bias


class _TiledLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        targets: Tensor,
        transform: LogitsTransform,
        dtype: torch.dtype,
    ) -> Tensor:
        token_grads = None
        if ctx.needs_input_grad[0]:
            token_grads = hidden.new_empty((len(rows), hidden.shape[1]), dtype=dtype)
        head = _Head(weight, bias, transform, dtype)
        log_probs, logsumexp = _forward(head, hidden, rows, targets, token_grads)
        for_head = (hidden, weight, bias) if any(ctx.needs_input_grad[1:3]) else (None,) * 3
        ctx.save_for_backward(rows, targets, logsumexp, token_grads, *for_head)
        ctx.transform, ctx.dtype = transform, dtype
        ctx.hidden_shape, ctx.hidden_dtype = hidden.shape, hidden.dtype
        return log_probs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, targets, logsumexp, token_grads, hidden, weight, bias = ctx.saved_tensors
        grad_hidden = grad_weight = grad_bias = None
        if weight is not None:
            head = _Head(weight, bias, ctx.transform, ctx.dtype)
            grad_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
            grad_bias = bias.new_empty(bias.shape) if ctx.needs_input_grad[2] else None
            tokens = rows, targets[:, None], logsumexp, -grad[:, None]
            with torch.autocast(grad.device.type, enabled=False):
                for vocabulary in _slices(len(weight), TILE_VOCABULARY):
                    _fill_head_grads(head, hidden, tokens, vocabulary, grad_weight, grad_bias)
        if token_grads is not None:
            grad_hidden = grad.new_zeros(ctx.hidden_shape, dtype=ctx.hidden_dtype)
            for tile in _slices(len(rows), TILE_TOKENS):
                scaled = (token_grads[tile] * grad[tile, None]).to(ctx.hidden_dtype)
                grad_hidden.index_copy_(0, rows[tile], scaled)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


def _forward(
    head: _Head, hidden: Tensor, rows: Tensor, targets: Tensor, token_grads: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and a column of logsumexps, and fill in `token_grads`."""
    results = [
        _score_tokens(
            head,
            hidden.index_select(0, rows[tile]).to(head.dtype),
            targets[tile, None],
            None if token_grads is None else token_grads[tile],
        )
        for tile in _slices(len(rows), TILE_TOKENS)
    ]
    log_probs, logsumexp = map(torch.cat, zip(*results, strict=True))
    return log_probs, logsumexp


def _score_tokens(
    head: _Head, hidden: Tensor, targets: Tensor, token_grads: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run an online softmax over the vocabulary, as flash attention does over keys.

    The sums leave out each token's target. Where its probability is near 1, the gradient would
    otherwise be a small difference of two rounded vectors.
    """
    wide = _wide(head.dtype)
    raw_target = hidden.new_zeros(targets.shape)
    peak = torch.full_like(raw_target, torch.finfo(wide).min, dtype=wide)
    others = torch.zeros_like(peak)
    weighted_others = None if token_grads is None else torch.zeros_like(hidden, dtype=wide)
    for vocabulary in _slices(len(head.weight), TILE_VOCABULARY):
        weight, bias = head.part(vocabulary)
        columns, is_inside = _locate(targets, vocabulary)
        raw = linear(hidden, weight, bias)
        raw_target = torch.where(is_inside, raw.gather(1, columns), raw_target)
        logits, backward = head.transform(raw)
        del raw
        last_peak, peak = peak, torch.maximum(peak, logits.detach().amax(1, keepdim=True))
        decay = (last_peak - peak).exp()
        terms = (logits - peak).exp_()
        del logits
        terms.scatter_(1, columns, terms.gather(1, columns).masked_fill(is_inside, 0))
        others = others * decay + terms.sum(1, keepdim=True)
        if weighted_others is not None:
            terms = backward(terms)
            torch.addcmul(terms @ weight, weighted_others, decay, out=weighted_others)
        del terms, backward
    target, backward = head.transform(raw_target)
    total = others + (target - peak).exp()
    if token_grads is not None and weighted_others is not None:
        own = head.weight.index_select(0, targets[:, 0]).to(head.dtype)
        token_grads.copy_(weighted_others.div_(-total).addcmul_(own, backward(others / total)))
    return (target - peak - total.log())[:, 0], peak + total.log()


def _fill_head_grads(
    head: _Head,
    hidden: Tensor,
    tokens: tuple[Tensor, ...],
    vocabulary: slice,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    """Sum the gradients of a part of the vocabulary over all tokens, and round them once.

    Args:
        tokens: The rows of `hidden`, and columns of their targets, their logsumexps and the
            gradients of their losses.
    """
    weight, bias = head.part(vocabulary)
    tiles, wide = _slices(len(tokens[0]), TILE_TOKENS), _wide(head.dtype)
    weight_sum, bias_sum = None, weight.new_zeros(len(weight), dtype=wide)
    for tile in tiles:
        rows, targets, logsumexp, grad_loss = (each[tile] for each in tokens)
        inputs = hidden.index_select(0, rows).to(head.dtype)
        logits, backward = head.transform(linear(inputs, weight, bias))
        grad = (logits - logsumexp).exp_()
        del logits
        columns, is_inside = _locate(targets, vocabulary)
        grad.scatter_(1, columns, grad.gather(1, columns) - is_inside.to(grad.dtype))
        grad = backward(grad.mul_(grad_loss))
        if grad_bias is not None:
            bias_sum += grad.sum(0, dtype=wide)
        if grad_weight is None:
            pass
        elif len(tiles) == 1 and grad_weight.dtype == head.dtype:
            torch.mm(grad.T, inputs, out=grad_weight[vocabulary])
        elif weight_sum is None:
            weight_sum = _wide_product(grad.T, inputs)
        else:
            weight_sum += _wide_product(grad.T, inputs)
        del grad, backward, inputs
    if grad_weight is not None and weight_sum is not None:
        grad_weight[vocabulary] = weight_sum
    if grad_bias is not None:
        grad_bias[vocabulary] = bias_sum


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _wide_product(first: Tensor, second: Tensor) -> Tensor:
    """Return `first @ second`, not rounded to 16 bits."""
    wide = _wide(first.dtype)
    # cuBLAS has no such product for bf16 before Ampere.
    is_supported = first.is_cuda and (
        first.dtype == torch.float16 or torch.cuda.get_device_capability(first.device)[0] >= 8
    )
    if is_supported and first.dtype != wide:
        return torch.mm(first, second, out_dtype=wide)
    return first.to(wide) @ second.to(wide)


def _slices(length: int, size: int) -> list[slice]:
    """Cut a range into slices of `size`. An empty range gives one empty slice."""
    return [slice(at, min(at + size, length)) for at in range(0, max(length, 1), size)]


def _locate(targets: Tensor, vocabulary: slice) -> tuple[Tensor, Tensor]:
    """Return each target's column in a part of the vocabulary, and whether it is in that part."""
    columns = targets - vocabulary.start
    nearest = columns.clamp(0, vocabulary.stop - vocabulary.start - 1)
    return nearest, nearest == columns
