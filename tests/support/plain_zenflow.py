"""ZenFlow from its definition: one master and one pair of moments a weight, and masks."""

import math

import torch


class PlainMatrix:
    """`phase` brings the ends of its windows forward by so many steps."""

    def __init__(self, weight, *, phase=0, sum_dtype=torch.float64, **options):
        self.options = {
            "betas": (0.9, 0.999),
            "eps": 1e-8,
            "weight_decay": 0.01,
            "topk_ratio": 0.1,
            "update_interval": 4,
            "select_interval": 100,
            "full_warm_up_rounds": 0,
            "cold_lr": "sqrt",
        } | options
        self.phase, self.sum_dtype = phase, sum_dtype
        self.weight = weight.detach().double().flatten(1).clone()
        self.m, self.v = torch.zeros_like(self.weight), torch.zeros_like(self.weight)
        width = self.weight.shape[1]
        # For each column, what is left of its moments' zero start.
        self.remains = torch.ones(2, width, dtype=torch.float64)
        self.hot = torch.zeros(width, dtype=torch.bool)
        self.steps, self.window, self.window_lengths = 0, [], []

    def adamw(self, columns, grad, lr, span):
        beta1, beta2 = (beta**span for beta in self.options["betas"])
        grad = grad[:, columns]
        m = self.m[:, columns] = beta1 * self.m[:, columns] + (1 - beta1) * grad
        v = self.v[:, columns] = beta2 * self.v[:, columns] + (1 - beta2) * grad**2
        self.remains[0, columns] *= beta1
        self.remains[1, columns] *= beta2
        first, second = 1 - self.remains[:, columns]
        self.weight[:, columns] *= 1 - lr * self.options["weight_decay"]
        self.weight[:, columns] -= lr * (m / first) / ((v / second).sqrt() + self.options["eps"])

    def flush(self):
        if length := len(self.window):
            grads, lrs = zip(*self.window, strict=True)
            divisor = {"sum": 1, "sqrt": math.sqrt(length), "mean": length}[self.options["cold_lr"]]
            total = torch.zeros_like(self.weight)
            for grad in grads:
                total = (total + grad).to(self.sum_dtype).double()
            self.adamw(~self.hot, total / length, sum(lrs) / divisor, length)
            self.window = []
            self.window_lengths.append(length)

    def step(self, grad, lr):
        grad, options = grad.double().flatten(1), self.options
        self.steps += 1
        since = self.steps - options["full_warm_up_rounds"]
        if since < 1:
            self.adamw(torch.ones_like(self.hot), grad, lr, 1)
            return
        if options["topk_ratio"] and (since - 1) % options["select_interval"] == 0:
            self.flush()
            scores = grad.square().sum(0).tolist()
            ranked = sorted(range(len(scores)), key=lambda column: (-scores[column], column))
            self.hot[:] = False
            self.hot[ranked[: max(1, int(options["topk_ratio"] * len(scores)))]] = True
        self.adamw(self.hot, grad, lr, 1)
        self.window.append((grad, lr))
        if options["update_interval"] == "auto":
            hot, cold = (
                sum(past[:, side].square().mean().sqrt() for past, _ in self.window)
                for side in (self.hot, ~self.hot)
            )
            if cold >= hot / len(self.window):
                self.flush()
        elif (since + self.phase) % options["update_interval"] == 0:
            self.flush()
