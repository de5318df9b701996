"""What a peer needs to train bf16 weights exactly: fp32 copies, and a cast each way."""

from collections.abc import Iterable

import torch


class Masters:
    """Every buffer is allocated once, and each cast is one call, so the peer pays the least."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self.weights = list(weights)
        self.params = [weight.detach().float() for weight in self.weights]
        self.grads = [torch.empty_like(param) for param in self.params]
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad

    @torch.no_grad()
    def read_gradients(self) -> None:
        torch._foreach_copy_(self.grads, [weight.grad for weight in self.weights])

    @torch.no_grad()
    def write_weights(self) -> None:
        torch._foreach_copy_(self.weights, self.params)
