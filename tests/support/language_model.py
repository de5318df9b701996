"""A tiny Llama, and our own loop, for the frameworks to be compared with."""

import math
import os
from functools import partial

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

import shardwise as sw
from support.lion import Lion

STEPS, BATCH, LR = 4, 8, 1e-2
ADAM = {"betas": (0.8, 0.9), "eps": 1e-6}
TOKENS = torch.randint(50, (STEPS * BATCH, 6), generator=torch.Generator().manual_seed(0))

OPTIMIZERS = {
    "adamw": (sw.AdamW, {"storage": sw.Storage("cpu")}),
    "offloaded": (sw.AdamW, {"overlap": "forward", "offload_grads": True}),
    "backward": (sw.AdamW, {"overlap": "backward"}),
    "zenflow": (sw.ZenFlow, {"update_interval": 3}),
    "apollo": (sw.Apollo, {"rank": 4}),
    "galore": (sw.GaLore, {"rank": 4}),
    "zeroflow": (sw.ZeroFlow, {"zo_eps": 1e-2}),
    "sam": (sw.SAM, {"rho": 0.2, "offload_grads": True}),
    # With no iteration, since that would amplify the rounding in which frameworks differ.
    "muon": (sw.Muon, {"ns_steps": 0}),
    "lion": (Lion, {"storage": sw.Storage("cpu")}),
    "looksam": (sw.LookSAM, {"rho": 0.2, "storage": sw.Storage("cpu")}),
    "nadam": (sw.Elementwise, {"optimizer_class": torch.optim.NAdam, "overlap": "forward"}),
    "gsam": (sw.GSAM, {"rho": 0.2, "alpha": 0.4}),
    "cflat": (sw.CFlat, {"rho": 0.2, "lamb": 0.4, "offload_grads": True}),
    "gam": (sw.GAM, {"rho": 0.2, "norm_rho": 0.1, "storage": sw.Storage("cpu")}),
}
WRAPPERS = [name for name, (kind, _) in OPTIMIZERS.items() if kind.traits.wraps_optimizer]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    return AutoModelForCausalLM.from_config(config)


def clip_of(name):
    return 0 if name in ("backward", "zeroflow") else 0.5


def build_optimizer(name, model):
    kind, keywords = OPTIMIZERS[name]
    trained = [param for param in model.parameters() if param.requires_grad]
    groups = [
        {"params": [param for param in trained if param.ndim > 1]},
        {"params": [param for param in trained if param.ndim == 1], "weight_decay": 0.0},
    ]
    keywords = {"lr": LR, "weight_decay": 0.1, "model": model, **keywords}
    keywords |= {Lion: {}, sw.Muon: {f"adamw_{k}": v for k, v in ADAM.items()}}.get(kind, ADAM)
    keywords |= {"max_grad_norm": clip_of(name)} if clip_of(name) else {}
    if kind.traits.wraps_optimizer:
        own = {key: keywords.pop(key) for key in kind.traits.wrapper_options if key in keywords}
        return kind(sw.AdamW(groups, **keywords), model=model, **own)
    return kind(params=groups, **keywords)


def own_loop(name, model=None):
    """Whole batches, at a rate that falls to zero: the losses, gradient norms and last weights."""
    model = llama() if model is None else model
    optimizer, losses, norms = build_optimizer(name, model), [], []

    def closure(tokens):
        loss = model(input_ids=tokens, labels=tokens).loss
        if torch.is_grad_enabled():
            loss.backward()
        return loss

    for step, tokens in enumerate(TOKENS.split(BATCH)):
        for group in optimizer.param_groups:
            group["lr"] = LR * (1 - step / STEPS)
        losses.append(optimizer.step(partial(closure, tokens)).item())
        norms.append(math.nan if optimizer.grad_norm is None else optimizer.grad_norm.item())
        optimizer.zero_grad()
    optimizer.flush()
    return losses, norms, sw.full_state_dict(model)["model"]


def as_if_launched():
    """The variables by which frameworks know that they are one of several ranks."""
    size = str(dist.get_world_size())
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", OMP_NUM_THREADS="1")
