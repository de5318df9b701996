"""Real Lightning runs compute what our own loop does, and resume exactly."""

import functools
import pkgutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import shardwise as sw
from support import language_model as lm
from support.training import assert_close, assert_identical

lightning = pytest.importorskip("lightning")


class Module(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.model, self.losses = name, lm.llama(), []
        self.first_losses = {}  # by step

    def configure_model(self):
        if self.device_mesh is not None:
            for block in (*self.model.model.layers, self.model):
                fully_shard(block, mesh=self.device_mesh["data_parallel"])

    def on_fit_start(self):
        # Lightning builds DDP, which copies rank 0's weights, on a stream that it never waits for.
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def training_step(self, tokens):
        self.losses.append(loss := self.model(tokens, labels=tokens).loss)
        self.first_losses.setdefault(self.global_step, loss)
        return loss

    def configure_optimizers(self):
        optimizer = lm.build_optimizer(self.name, self.model)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / lm.STEPS)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        """An epoch is half of the run."""
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        half = lm.TOKENS.chunk(2)[self.current_epoch]
        size = lm.BATCH // self.trainer.accumulate_grad_batches
        return DataLoader([batch.chunk(ranks)[rank] for batch in half.split(size)], batch_size=None)


class ManualModule(Module):
    def __init__(self, name):
        super().__init__(name)
        self.automatic_optimization = False

    def training_step(self, tokens):
        self.optimizers().step(closure=functools.partial(super().training_step, tokens))
        self.lr_schedulers().step()


def fit(out, name, engine=None, resume=None, kind=Module, device="cpu", **more):
    if engine:
        lm.as_if_launched()
        sharding = lightning.pytorch.strategies.ModelParallelStrategy
        strategy = sharding(2, 1) if engine == "fsdp" else "ddp"
        more |= {"devices": 2, "strategy": strategy, "use_distributed_sampler": False}
    is_one_pass = name in lm.WRAPPERS or kind is ManualModule
    trainer = lightning.Trainer(
        accelerator=device,
        max_epochs=2,
        reload_dataloaders_every_n_epochs=1,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(out, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"devices": 1, "accumulate_grad_batches": 1 if is_one_pass else 2} | more,
    )
    trainer.fit(module := kind(name), ckpt_path=resume)
    assert isinstance(module.model.state_dict()["lm_head.weight"], DTensor) == (engine == "fsdp")
    if name in lm.WRAPPERS:
        losses = torch.stack(list(module.first_losses.values())).detach()
    else:
        losses = torch.stack(module.losses).detach().view(-1, 2).mean(1)
    assert losses.device.type == device
    if engine:
        dist.all_reduce(losses.div_(2))
    return losses.tolist(), sw.full_state_dict(module.model).get("model")


def fit_and_resume(out, name, engine, device):
    kind = ManualModule if name == "zeroflow" else Module
    whole = fit(out / "0", name, engine, None, kind, device)
    return whole, fit(out / "1", name, engine, out / "0/epoch=0.ckpt", kind, device)


def cases():
    """Each on the CPU, and a few on a GPU as well unless the run is exhaustive."""
    names_by_engine = {
        None: (
            "adamw",
            "backward",
            "zenflow",
            "galore",
            *lm.WRAPPERS,
            "zeroflow",
            "lion",
            "muon",
            "nadam",
        ),
        "ddp": ("offloaded", "backward"),
        "fsdp": ("adamw", "apollo"),
    }
    for engine, names in names_by_engine.items():
        for name in names:
            yield name, engine, "cpu"
            is_sampled = engine is None and name in ("adamw", "backward")
            marks = [pytest.mark.gpu] + [pytest.mark.exhaustive] * (not is_sampled)
            yield pytest.param(name, engine, "cuda", marks=marks)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "engine", "device"), list(cases()))
def test_a_run_is_our_own_loops(request, own_loop, tmp_path, name, engine, device):
    if engine:
        ranks = request.getfixturevalue("two_ranks" if device == "cpu" else "two_gpus")
        runs = ranks(fit_and_resume, tmp_path, name, engine, device)[0]
    else:
        runs = fit_and_resume(tmp_path, name, None, device)
    (losses, weights), resumed = runs
    assert losses == pytest.approx(own_loop(name)[0], rel=1e-4)
    assert_close(weights, own_loop(name)[2], 1e-3)
    assert resumed[0] == losses[2:]
    assert_identical(resumed[1], weights)
    assert sw.checkpoint.inspect(tmp_path / "0/epoch=1.ckpt")["problems"] == []


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "more", "cause"),
    [
        ("sam", {"accumulate_grad_batches": 2}, "only the last micro-batch"),
        ("zeroflow", {}, "automatic_optimization = False"),
        ("offloaded", {"gradient_clip_val": 1.0}, "finds no gradients"),
    ],
)
def test_what_cannot_be_right_is_an_error(tmp_path, name, more, cause):
    with pytest.raises(ValueError, match=cause):
        fit(tmp_path, name, **more)


QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def declared_callbacks(package):
    """From pyproject.toml, which an editable install may be older than."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    return pkgutil.resolve_name(
        project["entry-points"][f"{package}.callbacks_factory"]["shardwise"]
    )()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_either_package_gets_the_callback_and_twice_does_no_harm(own_loop, package):
    pl = pytest.importorskip(package)

    class Simple(pl.LightningModule):
        def __init__(self, name):
            super().__init__()
            self.name, self.model = name, lm.llama()

        def training_step(self, tokens):
            return self.model(tokens, labels=tokens).loss

        configure_optimizers = Module.configure_optimizers

    def run(name, **more):
        callbacks = declared_callbacks(package) + declared_callbacks(package)
        assert isinstance(callbacks[0], pl.Callback)
        more |= {"max_epochs": 1, "accumulate_grad_batches": 2, "callbacks": callbacks}
        pl.Trainer(**QUIET, **more).fit(module := Simple(name), DataLoader(lm.TOKENS, 4))
        return sw.full_state_dict(module.model)["model"]

    for name in ("backward", "zenflow"):
        assert_close(run(name), own_loop(name)[2], 1e-3)
    with pytest.raises(ValueError, match="finds no gradients"):
        run("offloaded", gradient_clip_val=1.0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_imported", [True, False])
def test_a_trainer_with_another_optimizer_is_left_alone(monkeypatch, is_imported):
    class Odd(torch.optim.SGD):
        optimizer = property(lambda self: self)

        def flush(self):
            raise AssertionError("not shardwise's to call")

        accumulate = flush

    class Plain(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.weight * batch

        def configure_optimizers(self):
            return Odd(self.parameters(), 1.0)

    ours = ["shardwise.optim.base", "shardwise.integrations.wrapped"]
    for name in () if is_imported else ours:
        monkeypatch.delitem(sys.modules, name, raising=False)
    trainer = lightning.Trainer(
        **QUIET, max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1.0
    )
    trainer.fit(module := Plain(), DataLoader([1.0, 2.0, 3.0, 4.0], None))
    assert module.weight.item() == pytest.approx(-2)
    assert is_imported or not sys.modules.keys() & set(ours)
