"""Real DeepSpeed on CPU ranks, and a small model that is awkward to flatten."""

import argparse
import importlib.machinery
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

# Where `make test` installs it, out of the sight of transformers.
SEARCH_PATH = [*sys.path, str(Path(sys.prefix) / "deepspeed")]
IS_INSTALLED = importlib.machinery.PathFinder.find_spec("deepspeed", SEARCH_PATH) is not None

CLIENT_STATE = {"epoch": 1, "seen": [3, 5, 8], "flags": argparse.Namespace(note="toy")}
MOMENTS = ("exp_avg", "exp_avg_sq")


class Toy(nn.Module):
    """Odd sizes; tied, frozen, 0-dim and one-element parameters; two buffers."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(37, 11)
        self.frozen = nn.Linear(11, 11)
        self.frozen.weight.requires_grad_(False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(11), nn.Linear(11, 13), nn.Tanh(), nn.Linear(13, 11))
            for _ in range(2)
        )
        self.head = nn.Linear(11, 37, bias=False)
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.tensor(0.3))
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("shift", torch.randn(11))
        self.register_buffer("calls", torch.tensor(2**24 + 1))

    def forward(self, tokens):
        self.calls += 1
        x = self.frozen(self.embed(tokens))
        x = x + self.shift.to(x.dtype)
        for block in self.blocks:
            x = x + self.gain * block(x)
        logits = (self.head(x) * self.temperature).float()
        return nn.functional.cross_entropy(logits, tokens.roll(1))


def toy(seed=0):
    torch.manual_seed(seed)
    return Toy()


def groups_of(model):
    trained = [param for param in model.parameters() if param.requires_grad]
    others = [param for param in trained if param.ndim < 2 and param is not model.gain]
    return [
        {"params": [param for param in trained if param.ndim == 2], "weight_decay": 0.1},
        {"params": others, "lr": 3e-3, "weight_decay": 0.0},
        {"params": [model.gain], "betas": (0.8, 0.9)},
    ]


def batch(step):
    """The same on every rank, so that the world size cannot change the gradient."""
    return torch.randint(37, (16,), generator=torch.Generator().manual_seed(step))


def scheduler_of(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)


def plain_steps(model, optimizer, scheduler, steps):
    for step in steps:
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def plain_run(steps=3):
    model = toy()
    optimizer = torch.optim.AdamW(groups_of(model), lr=1e-2, eps=1e-6)
    scheduler = scheduler_of(optimizer)
    plain_steps(model, optimizer, scheduler, range(steps))
    return model, optimizer, scheduler


def plain_tensors(model, optimizer):
    """Under the keys of `--to safetensors`."""
    found = {
        f"model/{n}": t.detach() for n, t in (*model.named_parameters(), *model.named_buffers())
    }
    for name, param in model.named_parameters():
        state = optimizer.state.get(param, {})
        found |= {f"optim/{name}/{key}": state[key] for key in MOMENTS if key in state}
    return found


def import_deepspeed():
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(dist.get_rank()), LOCAL_SIZE="1")
    os.environ["WORLD_SIZE"] = str(dist.get_world_size())
    sys.path[:] = SEARCH_PATH
    os.environ["PATH"] += f"{os.pathsep}{SEARCH_PATH[-1]}/bin"  # for ninja
    import deepspeed

    # Its shared-memory collectives would need a compiler, and gloo does as well.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # It refuses fp16 on most CPUs, where torch computes it all the same.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


def config(stage, dtype="fp32", more=None, **zero):
    precision = {"bf16": {"enabled": True}, "fp16": {"enabled": True, "initial_scale_power": 8}}
    return {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **zero},
        "zero_allow_untested_optimizer": True,
        **({dtype: precision[dtype]} if dtype in precision else {}),
        **(more or {}),
    }


def start(settings, seed):
    deepspeed, model = import_deepspeed(), toy(seed)
    keywords = {"optimizer": torch.optim.AdamW(groups_of(model), lr=1e-2, eps=1e-6)}
    if "optimizer" in settings:
        keywords = {"model_parameters": groups_of(model)}
    return deepspeed.initialize(
        model=model, lr_scheduler=scheduler_of, config=settings, **keywords
    )[0]


def advance(engine, steps):
    for step in steps:
        engine.backward(engine(batch(step)))
        engine.step()


def tensors_of(engine):
    """What DeepSpeed itself says that it holds. Under round robin it is wrong about that."""
    deepspeed, model, wrapper = import_deepspeed(), engine.module, engine.optimizer
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        named = (*model.named_parameters(), *model.named_buffers())
        found = {f"model/{name}": tensor.detach().clone() for name, tensor in named}
    if hasattr(wrapper, "_relink_hp_params_optimizer_state"):
        wrapper._relink_hp_params_optimizer_state()
    for name, param in model.named_parameters():
        if not param.requires_grad:
            continue
        if engine.zero_optimization():
            found[f"model/{name}"] = deepspeed.utils.safe_get_full_fp32_param(param)
            state = {k: deepspeed.utils.safe_get_full_optimizer_state(param, k) for k in MOMENTS}
        elif hasattr(wrapper, "fp32_groups"):
            pairs = zip(sum(wrapper.fp16_groups, []), sum(wrapper.fp32_groups, []), strict=True)  # noqa: RUF017
            found[f"model/{name}"] = master = next(own for low, own in pairs if low is param)
            state = wrapper.optimizer.state[master]
        else:
            state = wrapper.state[param]
        found |= {f"optim/{name}/{key}": state[key] for key in MOMENTS}
    return {
        key: tensor.detach().to(torch.float32 if tensor.is_floating_point() else None, copy=True)
        for key, tensor in found.items()
    }


def train_and_save(path, settings):
    """The state at the checkpoint, and one step on."""
    engine = start(settings, seed=0)
    advance(engine, range(3))
    engine.save_checkpoint(str(path), client_state=CLIENT_STATE)
    saved = tensors_of(engine)
    advance(engine, [3])
    return saved, tensors_of(engine)


def resume(path, settings, save_to=None):
    """The state as loaded and one step on, and all else that the engine restored."""
    engine = start(settings, seed=1)
    _, client = engine.load_checkpoint(str(path))
    restored = {
        "client": {key: client[key] for key in CLIENT_STATE if key in client},
        "steps": engine.global_steps,
        "rates": [group["lr"] for group in engine.optimizer.param_groups],
        "loss_scale": getattr(engine.optimizer, "loss_scale", None),
    }
    loaded = tensors_of(engine)
    advance(engine, [3])
    if save_to:
        engine.save_checkpoint(str(save_to))
    return loaded, tensors_of(engine), restored


def to_universal(source, destination):
    import_deepspeed()
    from deepspeed.checkpoint import ds_to_universal

    if dist.get_rank() == 0:
        sys.argv[1:] = [
            *("--input_folder", str(source), "--output_folder", str(destination)),
            *("--num_extract_workers", "1", "--num_merge_workers", "1"),
        ]
        ds_to_universal.main(ds_to_universal.parse_arguments())


def zero_to_fp32(path):
    import_deepspeed()
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return get_fp32_state_dict_from_zero_checkpoint(str(path))
