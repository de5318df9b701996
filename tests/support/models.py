import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 37
WIDTH = 50


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.tall = nn.Linear(WIDTH, 341)
        self.wide = nn.Linear(341, WIDTH, bias=False)
        self.experts = nn.Parameter(torch.randn(2, WIDTH, WIDTH) * 0.1)
        self.one_row = nn.Linear(WIDTH, 1, bias=False)

    def forward(self, x):
        # Reads a child's weight without calling the child.
        gate = torch.sigmoid(F.linear(x, self.one_row.weight))
        x = x + gate * self.wide(torch.tanh(self.tall(self.norm(x))))
        return x + torch.tanh(x @ self.experts[0]) @ self.experts[1]


class Awkward(nn.Module):
    """Tall, wide, 3-D and one-row weights; tied, frozen and unused ones; a buffer."""

    def __init__(self, exotic=True):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.unused = nn.Linear(3, 2)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.2)
        self.register_buffer("calls", torch.tensor(2**24 + 1))
        self.exotic = exotic
        if exotic:  # fully_shard alone takes neither of these
            self.temperature = nn.Parameter(torch.tensor(1.5))
            self.transposed = nn.Parameter((torch.randn(WIDTH, WIDTH) * 0.1).t())

    def forward(self, tokens):
        self.calls += 1
        x = self.frozen(self.embed(tokens))
        for block in self.blocks:
            x = block(x)
        if self.exotic:
            x = (x + x @ self.transposed) * self.temperature
        logits = self.head(x).float()
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(1, dims=1).flatten())


def awkward(dtype=torch.float32, device="cpu", *, exotic=True, seed=0):
    torch.manual_seed(seed)
    return Awkward(exotic).to(device, dtype)


class Untied(nn.Module):
    """An embedding, blocks and a head. `use` says how the forward gets at the first and last."""

    def __init__(self, use="call", blocks=2, width=16, vocabulary=VOCABULARY):
        super().__init__()
        torch.manual_seed(0)
        self.use = use
        self.head = nn.Linear(width, vocabulary)  # first, although it runs last
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(blocks))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        early = self.embed.weight
        x = F.embedding(tokens, early) if self.use == "read" else self.embed(tokens)
        # As transformers' `model.device` and `model.dtype` do.
        x = x + torch.ones(1, device=next(self.parameters()).device, dtype=early.dtype)
        for block in self.blocks:
            x = x + block(x).tanh()
        x = self.norm(x)
        if self.use == "read":
            logits = F.linear(x, self.head.weight, self.head.bias)
        elif self.use == "chunks":
            logits = torch.cat([self.head(part) for part in x.split(8)])
        else:
            logits = self.head(x)
            logits /= 2
        if self.use == "both":
            logits = logits + x @ early.t() + self.head.weight.square().sum(1)
        return F.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1, dims=1).flatten())


def two_groups(model):
    params = list(model.parameters())
    return [
        {"params": [p for p in params if p.ndim > 1]},
        {"params": [p for p in params if p.ndim <= 1], "lr": 3e-3, "weight_decay": 0.0},
    ]


def tokens(step, micro_batch=0, device="cpu"):
    """24 sequences, which 1, 2, 3, 4 or 8 ranks can share evenly."""
    generator = torch.Generator().manual_seed(1000 * step + micro_batch)
    return torch.randint(VOCABULARY, (24, 2), generator=generator).to(device)
