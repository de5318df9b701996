"""Real Trainer and TRL runs compute what our own loop does, and resume exactly."""

import math
import os
from itertools import count, product

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from support import language_model as lm
from support.libraries import needs
from support.training import assert_close, assert_identical

accelerate = pytest.importorskip("accelerate")

DATA = [{"input_ids": tokens, "labels": tokens} for tokens in lm.TOKENS]


def arguments(out, name="adamw", kind=transformers.TrainingArguments, **more):
    accelerate.state.AcceleratorState._reset_state(True)
    os.environ.pop("ACCELERATE_USE_FSDP", None)  # which a run with FSDP on GPUs leaves behind
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    usual = {
        "max_steps": lm.STEPS,
        "per_device_train_batch_size": lm.BATCH // 2 // ranks,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
        "learning_rate": lm.LR,
        "weight_decay": 0.1,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-6,
        "max_grad_norm": lm.clip_of(name),
        "logging_steps": 1,
        "save_steps": 2,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    args = kind(str(out), **usual | more)
    args._n_gpu = min(args.n_gpu, 1)  # as if this process saw only the first
    return args


def outcome(trainer):
    logs = [line for line in trainer.state.log_history if "loss" in line]
    norms = [line.get("grad_norm", math.nan) for line in logs]
    return [line["loss"] for line in logs], norms, sw.full_state_dict(trainer.model).get("model")


def assert_same_run(found, expected, tolerance=1e-4):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    assert found[1] == pytest.approx(expected[1], rel=10 * tolerance, nan_ok=True)
    assert_close(found[2], expected[2], 10 * tolerance)


def turn_fsdp_on(trainer):
    """Accelerate takes its FSDP branch only on a GPU, though all of it runs on a CPU."""
    plugin = accelerate.FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    trainer.accelerator.state.distributed_type = accelerate.DistributedType.FSDP
    trainer.accelerator.state.fsdp_plugin = plugin
    trainer.is_fsdp_enabled = True


def train_and_resume(out, name, engine=None, device="cpu"):
    if engine:
        lm.as_if_launched()
    runs = []
    for resume in (None, str(out / "0/checkpoint-2")):
        model = sw.shard(lm.llama(), params="cpu") if engine == "shard" else lm.llama()
        more = {"fsdp": True} if engine in ("fsdp", "accelerate") else {}
        args = arguments(out / str(len(runs)), name, use_cpu=device == "cpu", **more)
        trainer = sw.Trainer(
            model, args, train_dataset=DATA, optimizer_cls_and_kwargs=lm.OPTIMIZERS[name]
        )
        if engine == "accelerate":
            turn_fsdp_on(trainer)
        elif not resume:
            trainer.evaluate(DATA[:4])  # which must not cost the run its DDP wrapper
        trainer.train(resume)
        resting = "cpu" if engine == "shard" else device
        assert {weight.device.type for weight in model.state_dict().values()} == {resting}
        assert {buffer.device.type for buffer in model.buffers()} == {device}
        is_sharded = {isinstance(param, DTensor) for param in model.state_dict().values()}
        assert is_sharded == {engine not in (None, "ddp")}
        assert isinstance(trainer.model_wrapped, DistributedDataParallel) == (engine == "ddp")
        trainer.save_model(str(out / "final"))
        runs.append(outcome(trainer))
    return runs


def check(runs, expected, out, name):
    whole, resumed = runs
    assert_same_run(whole, expected, 2e-3 if name == "zeroflow" else 1e-4)
    assert resumed[0] == whole[0]
    assert_identical(resumed[2], whole[2])
    saved = transformers.AutoModelForCausalLM.from_pretrained(out / "final")
    assert_identical(saved.state_dict(), whole[2])
    assert sw.checkpoint.inspect(out / "0")["step"] == lm.STEPS


@pytest.mark.parametrize("name", lm.OPTIMIZERS)
def test_in_one_process(own_loop, tmp_path, name):
    check(train_and_resume(tmp_path, name), own_loop(name), tmp_path, name)


def two_rank_cases():
    """Those with hooks or closures under each engine, and the others by turns."""
    engines = ("ddp", "accelerate", "fsdp", "shard")
    for row, name in enumerate(lm.OPTIMIZERS):
        for column, engine in enumerate(engines):
            has_hooks = name in ("offloaded", "backward", "zeroflow", "sam") and column < 2
            is_sampled = has_hooks or (row % len(engines) == column and name not in ("gsam", "gam"))
            yield pytest.param(name, engine, marks=() if is_sampled else pytest.mark.exhaustive)


@pytest.mark.parametrize(("name", "engine"), list(two_rank_cases()))
def test_on_two_ranks(two_ranks, own_loop, tmp_path, name, engine):
    check(two_ranks(train_and_resume, tmp_path, name, engine)[0], own_loop(name), tmp_path, name)


def sampled(cases, usual):
    """The others run with --exhaustive, since a Trainer is slow on the simulated GPU."""
    marks = {True: (), False: pytest.mark.exhaustive}
    return [pytest.param(case, marks=marks[case in usual]) for case in cases]


@pytest.mark.gpu
@pytest.mark.parametrize("name", sampled(lm.OPTIMIZERS, ("backward", "zeroflow", "sam")))
def test_on_a_gpu(own_loop, tmp_path, name):
    check(train_and_resume(tmp_path, name, device="cuda"), own_loop(name), tmp_path, name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    sampled(
        product(lm.OPTIMIZERS, ("ddp", "fsdp", "shard")),
        [("offloaded", "ddp"), ("adamw", "fsdp"), ("zenflow", "shard")],
    ),
    ids="-".join,
)
def test_on_two_gpus(two_gpus, own_loop, tmp_path, case):
    name, engine = case
    runs = two_gpus(train_and_resume, tmp_path, name, engine, "cuda")[0]
    check(runs, own_loop(name), tmp_path, name)


@pytest.mark.gpu
@pytest.mark.parametrize(("autocast", "overlap"), [("bf16", "forward"), ("fp16", None)])
def test_mixed_precision_with_state_on_the_host_is_the_stock_trainers_run(
    tmp_path, autocast, overlap
):
    def train(folder, kind, choice=None, resume=None):
        args = arguments(tmp_path / folder, use_cpu=False, **{autocast: True})
        trainer = kind(lm.llama(), args, train_dataset=DATA, optimizer_cls_and_kwargs=choice)
        trainer.train(resume)
        assert (trainer.accelerator.scaler is not None) == (autocast == "fp16")
        return outcome(trainer)

    ours = sw.Trainer, (sw.AdamW, {"storage": sw.Storage("cpu"), "overlap": overlap})
    whole = train("whole", *ours)
    assert_same_run(whole, train("stock", transformers.Trainer), 2e-3)
    assert_identical(train("resumed", *ours, str(tmp_path / "whole/checkpoint-2"))[2], whole[2])


@pytest.mark.gpu
def test_several_gpus_in_one_process_are_an_error(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    accelerate.state.AcceleratorState._reset_state(True)
    with pytest.raises(ValueError, match="start with torchrun"):
        sw.Trainer(lm.llama(), transformers.TrainingArguments(str(tmp_path)), train_dataset=DATA)


def train_with_trl(out, name, resume=None):
    import datasets
    import trl
    from tokenizers import Tokenizer, models

    class SFTTrainer(sw.TrainerMixin, trl.SFTTrainer):
        pass

    lm.as_if_launched()
    vocabulary = Tokenizer(models.WordLevel({str(n): n for n in range(50)}, "0"))
    trainer = SFTTrainer(
        lm.llama(),
        arguments(out, name, trl.SFTConfig, bf16=False, fsdp=True, loss_type="nll"),
        train_dataset=datasets.Dataset.from_dict({"input_ids": lm.TOKENS.tolist()}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=vocabulary, eos_token="1"
        ),
        optimizer_cls_and_kwargs=lm.OPTIMIZERS[name],
    )
    trainer.train(resume)
    assert all(isinstance(param, DTensor) for param in trainer.model.state_dict().values())
    assert "mean_token_accuracy" in trainer.state.log_history[0]
    return outcome(trainer)


@needs("trl", "datasets")
@pytest.mark.parametrize("name", ["zenflow", "zeroflow", "sam"])
def test_trl_on_two_ranks(two_ranks, own_loop, tmp_path, name):
    whole = two_ranks(train_with_trl, tmp_path / "0", name)[0]
    assert_same_run(whole, own_loop(name), 2e-3 if name == "zeroflow" else 1e-4)
    resumed = two_ranks(train_with_trl, tmp_path / "1", name, str(tmp_path / "0/checkpoint-2"))[0]
    assert_identical(resumed[2], whole[2])


def stock(out, model=None, choice=None, resume=None, kind=transformers.Trainer):
    trainer = kind(
        model or lm.llama(), arguments(out), train_dataset=DATA, optimizer_cls_and_kwargs=choice
    )
    trainer.train(resume and str(resume))
    return outcome(trainer)


@pytest.mark.parametrize("name", ["adamw", "zenflow", "galore"])
def test_the_stock_trainer_takes_those_without_a_closure(own_loop, tmp_path, name):
    kind, keywords = lm.OPTIMIZERS[name]
    choice = kind, {"lr": lm.LR, **lm.ADAM, **keywords}
    if name == "galore":  # which has no model= here, by which to leave the embedding out
        with pytest.raises(ValueError, match="is an embedding"):
            stock(tmp_path / "refused", choice=choice)
        choice[1]["target_modules"] = ".*"
    whole = stock(tmp_path / "0", choice=choice)
    if name != "galore":
        assert whole[0] == pytest.approx(own_loop(name)[0], rel=1e-5)
    resumed = stock(tmp_path / "1", choice=choice, resume=tmp_path / "0/checkpoint-2")
    assert_identical(resumed[2], whole[2])


@pytest.mark.parametrize("to", [None, "deepspeed"])
def test_it_takes_over_from_the_stock_trainer_and_from_deepspeed(tmp_path, to):
    whole, start = stock(tmp_path / "0"), tmp_path / "0/checkpoint-2"
    if to:
        sw.checkpoint.convert(start, start := tmp_path / "moved", to, stage=3, world_size=3)
    assert_same_run(stock(tmp_path / "1", resume=start, kind=sw.Trainer), whole)


def with_lora():
    import peft

    return peft.get_peft_model(
        lm.llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    )


@needs("peft")
@pytest.mark.parametrize("kind", [transformers.Trainer, sw.Trainer], ids=["stock", "ours"])
def test_peft(tmp_path, kind):
    import peft

    choice = sw.AdamW, {"lr": lm.LR, **lm.ADAM}
    whole = stock(tmp_path / "0", with_lora(), choice, kind=kind)
    assert_same_run(whole, lm.own_loop("adamw", with_lora()))
    resumed = stock(tmp_path / "1", with_lora(), choice, tmp_path / "0/checkpoint-2", sw.Trainer)
    assert_same_run(resumed, whole)
    assert sw.checkpoint.inspect(tmp_path / "1")["parameters"] == 2 * 2 * 64
    sw.checkpoint.convert(tmp_path / "0", tmp_path / "adapter", "hf")
    assert_identical(
        peft.PeftModel.from_pretrained(lm.llama(), tmp_path / "adapter").state_dict(), whole[2]
    )


def test_a_compiled_model(own_loop):
    model = torch.compile(lm.llama(), backend="eager")
    assert_same_run(lm.own_loop("offloaded", model), own_loop("offloaded"))


def prepared_by_accelerate(name):
    lm.as_if_launched()
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator, model = accelerate.Accelerator(cpu=True), lm.llama()
    model, optimizer = accelerator.prepare(model, lm.build_optimizer(name, model))
    assert isinstance(model, DistributedDataParallel)
    for step, batch in enumerate(lm.TOKENS.split(lm.BATCH)):
        for group in optimizer.param_groups:
            group["lr"] = lm.LR * (1 - step / lm.STEPS)
        tokens = batch.chunk(2)[dist.get_rank()]
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
    return sw.full_state_dict(model).get("model")


@pytest.mark.parametrize("name", ["apollo", "backward"])
def test_accelerator_prepare(two_ranks, own_loop, name):
    assert_close(two_ranks(prepared_by_accelerate, name)[0], own_loop(name)[2], 1e-3)


@pytest.mark.parametrize(
    ("choice", "more", "cause"),
    [
        (lm.OPTIMIZERS["backward"], {}, "set max_grad_norm=0"),
        (lm.OPTIMIZERS["offloaded"], {"fp16": True}, "fp16 loss scaling"),
        (lm.OPTIMIZERS["zeroflow"], {"fp16": True}, "fp16 loss scaling"),
        ((sw.AdamW, {"lr": 1.0}), {}, "disagrees with learning_rate"),
        ((sw.Elementwise, {"optimizer_class": "os.system"}), {}, "needs a class"),
        ((torch.optim.SGD, {}), {}, "one of shardwise's optimizer classes"),
    ],
)
def test_what_cannot_be_right_is_an_error(tmp_path, choice, more, cause):
    args = arguments(tmp_path, **more)
    with pytest.raises((TypeError, ValueError), match=cause):
        sw.Trainer(lm.llama(), args, train_dataset=DATA, optimizer_cls_and_kwargs=choice).train()


def test_an_optimizer_of_ones_own_cannot_lose_the_clipping(tmp_path):
    model = lm.llama()
    optimizer = sw.AdamW(model.parameters(), model=model, offload_grads=True)
    trainer = sw.Trainer(
        model, arguments(tmp_path), train_dataset=DATA, optimizers=(optimizer, None)
    )
    with pytest.raises(ValueError, match="make them agree"):
        trainer.train()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["offloaded", "zeroflow", "sam"])
def test_trainers_own_compiling(own_loop, tmp_path, name):
    args = arguments(tmp_path, name, torch_compile=True, torch_compile_backend="eager")
    trainer = sw.Trainer(
        lm.llama(), args, train_dataset=DATA, optimizer_cls_and_kwargs=lm.OPTIMIZERS[name]
    )
    trainer.train()
    assert_same_run(outcome(trainer), own_loop(name), 2e-3 if name == "zeroflow" else 1e-4)


def run_out_of_memory(out, name, engine, where, call):
    """The first attempt fails in that `call` of a block, and the second has the usual batch."""
    if engine:
        lm.as_if_launched()
    model = sw.shard(lm.llama(), params="cpu") if engine == "shard" else lm.llama()
    calls = count(1)

    def fail(*_):
        if next(calls) == call:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def hook(_, __, output):
        if where == "forward":
            fail()
        else:
            output.register_hook(fail)

    model.model.layers[0].mlp.register_forward_hook(hook)
    more = {"fsdp": True} if engine == "accelerate" else {}
    args = arguments(out, name, auto_find_batch_size=True, save_strategy="no", **more)
    args.per_device_train_batch_size += 1
    trainer = sw.Trainer(
        model, args, train_dataset=DATA, optimizer_cls_and_kwargs=lm.OPTIMIZERS[name]
    )
    if engine == "accelerate":
        turn_fsdp_on(trainer)
        accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP  # to last
    trainer.add_callback(left := GradientsLeft())
    trainer.train()
    assert trainer.state.train_batch_size == args.per_device_train_batch_size - 1
    assert not left.any or name not in ("offloaded", "backward")
    return outcome(trainer)


class GradientsLeft(transformers.TrainerCallback):
    any = False

    def on_pre_optimizer_step(self, *_, model, **__):
        self.any |= any(param.grad is not None for param in model.parameters())


def retries():
    usual = {
        ("offloaded", None, "backward"),
        ("zeroflow", None, "forward"),
        ("sam", None, "backward"),
        ("offloaded", "ddp", "backward"),
        ("adamw", "accelerate", "forward"),
    }
    cases = product(lm.OPTIMIZERS, (None, "ddp", "accelerate", "shard"), ("forward", "backward"))
    return sampled([c for c in cases if c[2] == "forward" or lm.clip_of(c[0])], usual)


@pytest.mark.parametrize("case", retries(), ids=lambda case: "-".join(map(str, case)))
def test_a_retry_with_a_smaller_batch_starts_clean(request, own_loop, tmp_path, case):
    name, engine, _ = case
    arguments = (tmp_path, *case, 4 if name in (*lm.WRAPPERS, "zeroflow") else 2)
    if engine:
        found = request.getfixturevalue("two_ranks")(run_out_of_memory, *arguments)[0]
    else:
        found = run_out_of_memory(*arguments)
    assert_same_run(found, own_loop(name), 2e-3 if name == "zeroflow" else 1e-4)


def test_a_retry_does_not_start_from_half_a_step(tmp_path):
    with pytest.raises(RuntimeError, match="cannot start again from these"):
        run_out_of_memory(tmp_path, "backward", None, "backward", 2)


def test_loss_scaling_logs_true_values_and_resumes(tmp_path):
    def train(folder, scaling, resume=None, **more):
        model = lm.llama().half() if scaling else lm.llama().half().float()
        choice = sw.AdamW, {"loss_scaling": scaling, "offload_grads": True}
        args = arguments(tmp_path / folder, learning_rate=1e-3, **more)
        trainer = sw.Trainer(model, args, train_dataset=DATA, optimizer_cls_and_kwargs=choice)
        trainer.train(resume)
        return outcome(trainer), trainer.optimizer.optimizer.loss_scale

    scaling = sw.LossScaling(init_scale=2**10, growth_interval=3)
    (half, scale), (full, _) = train("half", scaling), train("full", None)
    assert scale == 2**11
    assert half[0] == pytest.approx(full[0], rel=1e-3)
    assert half[1] == pytest.approx(full[1], rel=1e-2)
    resumed, scale = train("resumed", scaling, tmp_path / "half" / "checkpoint-2")
    assert scale == 2**11
    assert_identical(resumed[2], half[2])
    with pytest.raises(ValueError, match="turn fp16 mixed precision off"):
        train("twice", scaling, fp16=True)
