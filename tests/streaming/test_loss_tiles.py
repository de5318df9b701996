"""The tiled log-probabilities and their gradients, against whole logits."""

import pytest
import torch
from torch.nn.functional import linear

from shardwise.streaming.loss import tiles as loss_tiles
from shardwise.streaming.loss.tiles import LogitsTransform, target_log_probs

TOKENS, WIDTH, VOCABULARY = 200, 16, 150
PLAIN = LogitsTransform()


@pytest.fixture(autouse=True)
def uneven_tiles(monkeypatch):
    monkeypatch.setattr(loss_tiles, "TILE_TOKENS", 7)
    monkeypatch.setattr(loss_tiles, "TILE_VOCABULARY", 64)


def operands(dtype):
    torch.manual_seed(0)
    shapes = (TOKENS, WIDTH), (VOCABULARY, WIDTH), (VOCABULARY,)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


@torch.no_grad()
def error(found, expected):
    return float(torch.dist(found.double(), expected.double()) / expected.double().norm())


@pytest.mark.parametrize("count", [0, 5, 30])
@pytest.mark.parametrize("is_capped", [False, True])
def test_values_and_gradients(count, is_capped):
    hidden, weight, bias = tensors = operands(torch.float64)
    rows, targets = torch.randperm(TOKENS)[:count], torch.randint(VOCABULARY, (count,))
    targets[:4] = torch.tensor([0, 63, 64, VOCABULARY - 1])[:count]
    logits, transform = linear(hidden[rows], weight, bias), PLAIN
    if is_capped:
        logits, transform = (
            (logits / 3).tanh() * 2,
            PLAIN.then("div", 3).then("tanh").then("mul", 2),
        )
    expected = logits.log_softmax(1).gather(1, targets[:, None])[:, 0]
    found = target_log_probs(*tensors, rows, targets, transform, torch.float64)
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, tensors, upstream) for each in (found, expected))
    )


def test_the_heads_gradient_is_rounded_once(monkeypatch):
    tensors, rows = operands(torch.bfloat16), torch.arange(TOKENS)
    targets, grads = torch.randint(VOCABULARY, (TOKENS,)), []
    for size in (2, TOKENS):
        monkeypatch.setattr(loss_tiles, "TILE_TOKENS", size)
        log_probs = target_log_probs(*tensors, rows, targets, PLAIN, torch.bfloat16)
        grads.append(torch.autograd.grad(log_probs.sum(), tensors[1:]))
    # Rounding each of the 100 partial products would already differ by 2e-3.
    assert max(map(error, *grads)) < 2e-4


def test_the_gradient_of_a_nearly_certain_token_keeps_its_precision():
    weight, rows = operands(torch.bfloat16)[1], torch.arange(VOCABULARY)
    weight = torch.nn.functional.normalize(weight.detach()) * 5
    hidden = weight.clone().requires_grad_()
    log_probs = target_log_probs(hidden, weight, None, rows, rows, PLAIN, torch.bfloat16)
    assert log_probs.median() > -1e-3
    probs = linear(hidden, weight).double().softmax(1)
    expected = (torch.eye(VOCABULARY) - probs) @ weight.double()
    assert max(map(error, torch.autograd.grad(log_probs.sum(), hidden)[0], expected)) < 2e-2


def test_a_part_of_the_vocabulary_may_be_masked_out():
    hidden, weight, bias = operands(torch.float32)
    bias = bias.detach().masked_fill(torch.arange(VOCABULARY) < 64, -torch.inf)
    rows = torch.arange(3)
    found = target_log_probs(hidden, weight, bias, rows, rows + 70, PLAIN, torch.float32)
    torch.testing.assert_close(found, linear(hidden, weight, bias).log_softmax(1)[rows, rows + 70])


@pytest.mark.parametrize("target", [-1, VOCABULARY])
def test_a_target_outside_the_vocabulary_is_an_error(target):
    rows, targets = torch.tensor([0]), torch.tensor([target])
    with pytest.raises(RuntimeError, match="out of bounds"):
        target_log_probs(*operands(torch.float32), rows, targets, PLAIN, torch.float32)
