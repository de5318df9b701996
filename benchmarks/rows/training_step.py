"""Ways to train a model. A builder takes the bf16 model and the batch, and returns its loop."""

import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import clip_grad_norm_

import shardwise as sw
from benchmarks.pcie import Traffic
from benchmarks.rows.low_rank import PAIRS, Pair
from benchmarks.rows.masters import Masters

ADAMW = {"lr": 1e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
MAX_GRAD_NORM = 1.0
COMPACT_BYTES = 3.0625
MICRO_BATCHES = 4  # in the rows that accumulate gradients
ZENFLOW_WINDOW = 4


def nothing() -> None:
    pass


@dataclass(frozen=True)
class Loop:
    step: Callable[[], Tensor]  # Returns the loss.
    wait: Callable[[], None] = nothing  # Waits for work that `step` left running on the host.


@dataclass(frozen=True)
class Row:
    build: Callable[[Module, Tensor], Loop]
    clips: bool | None = True
    fp32_state: bool | None = True
    packages: tuple[str, ...] = ()
    needs_gpu: bool = False
    traffic: Traffic | None = None
    is_adamw: bool = True
    micro_batches: int = 1  # each is as large as the job's batch
    window: int = 1  # the steps after which the optimizer's work repeats


def forward(model: Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens).loss


def plain_loop(
    model: Module,
    tokens: Tensor,
    update: Callable[[], object],
    wait: Callable[[], None] = nothing,
    micro_batches: int = 1,
    accumulate: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Loop:
    *earlier, last = tokens.chunk(micro_batches)

    def backward(batch: Tensor) -> Tensor:
        loss = forward(model, batch)
        (loss / micro_batches if earlier else loss).backward()
        return loss.detach()

    def step() -> Tensor:
        for batch in earlier:
            with accumulate():
                backward(batch)
        loss = backward(last)
        update()
        model.zero_grad()
        return loss

    return Loop(step, wait)


def shardwise_row(
    tier: str,
    traffic: Traffic | None = None,
    *,
    precision: str = "exact",
    params: str = "device",
    optimizer_class: Callable[..., Any] = sw.AdamW,
    micro_batches: int = 1,
    streams_blocks: bool = False,
    **keywords: Any,
) -> Row:
    clips = keywords.get("overlap") != "backward"

    def build(model: Module, tokens: Tensor) -> Loop:
        if params != "device":
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
            sw.shard(model, params=params, path=swap_folder(params))
        if streams_blocks:
            sw.recompute(model, micro_batch_size=len(tokens) // micro_batches, offload=True)
        optimizer = optimizer_class(
            model.parameters(),
            **ADAMW,
            storage=sw.Storage(tier, path=swap_folder(tier), precision=precision),
            max_grad_norm=MAX_GRAD_NORM if clips else None,
            model=model,
            **keywords,
        )

        def update() -> None:
            optimizer.step()
            optimizer.zero_grad()

        wait, accumulate = optimizer.synchronize, optimizer.accumulate
        calls = 1 if streams_blocks else micro_batches
        return plain_loop(model, tokens, update, wait, calls, accumulate)

    return Row(
        build,
        clips,
        fp32_state=precision == "exact",
        traffic=traffic,
        is_adamw=optimizer_class is sw.AdamW,
        micro_batches=micro_batches,
        window=keywords.get("update_interval", 1),
    )


accumulating_row = partial(shardwise_row, "cpu", micro_batches=MICRO_BATCHES)
streaming_row = partial(accumulating_row, params="cpu", overlap="forward", streams_blocks=True)
zenflow_row = partial(
    shardwise_row, optimizer_class=sw.ZenFlow, update_interval=ZENFLOW_WINDOW, overlap="forward"
)


def swap_folder(tier: str) -> str | None:
    return tempfile.gettempdir() if tier == "disk" else None


def torch_loop(model: Module, tokens: Tensor, micro_batches: int = 1) -> Loop:
    masters = Masters(model.parameters())
    optimizer = torch.optim.AdamW(masters.params, fused=True, **ADAMW)

    def update() -> None:
        masters.read_gradients()
        clip_grad_norm_(masters.params, MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        masters.write_weights()

    return plain_loop(model, tokens, update, micro_batches=micro_batches)


def low_rank_rows(name: str) -> dict[str, Row]:
    def pair_for(model: Module) -> Pair:
        return PAIRS[name].at_most(rank=model.config.hidden_size // 4)

    def ours(params: Any, model: Module, **keywords: Any) -> Any:
        return PAIRS[name].ours(params, model=model, **pair_for(model).options, **keywords)

    def peer(model: Module, tokens: Tensor) -> Loop:
        optimizer = pair_for(model).peer_for(model, MAX_GRAD_NORM, **ADAMW)
        return plain_loop(model, tokens, optimizer.step)

    layerwise = {"overlap": "backward", "precision": "compact"}
    return {
        f"shardwise-{name}": shardwise_row("device", optimizer_class=ours),
        f"shardwise-{name}-layerwise": shardwise_row("device", optimizer_class=ours, **layerwise),
        f"{name}-peer": Row(peer, fp32_state=False, packages=(PAIRS[name].package,)),
    }


def zeroflow_loop(model: Module, tokens: Tensor) -> Loop:
    optimizer = sw.ZeroFlow(model.parameters(), 1e-6, model=model)
    return Loop(partial(optimizer.step, partial(forward, model, tokens)))


def sam_loop(model: Module, tokens: Tensor) -> Loop:
    base = sw.AdamW(model.parameters(), **ADAMW, max_grad_norm=MAX_GRAD_NORM, model=model)

    def closure() -> Tensor:
        (loss := forward(model, tokens)).backward()
        return loss.detach()

    return Loop(partial(sw.SAM(base, model=model).step, closure))


def fsdp2_offload_loop(model: Module, tokens: Tensor) -> Loop:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    start_single_rank("cpu:gloo,cuda:nccl" if tokens.is_cuda else "gloo")
    # FSDP2's masters are the parameters themselves.
    model.float()
    for module in [*model.model.layers, model]:
        fully_shard(
            module,
            mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16),
            offload_policy=CPUOffloadPolicy(pin_memory=tokens.is_cuda),
        )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def update() -> None:
        clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()

    return plain_loop(model, tokens, update)


def torchao_loop(model: Module, tokens: Tensor) -> Loop:
    from torchao.optim import CPUOffloadOptimizer

    optimizer = CPUOffloadOptimizer(model.parameters(), offload_gradients=True, fused=True, **ADAMW)
    return plain_loop(model, tokens, optimizer.step)


def deepspeed_row(needs_gpu: bool = False, micro_batches: int = 1, **zero: Any) -> Row:
    return Row(
        partial(deepspeed_loop, zero, micro_batches),
        packages=("deepspeed",),
        needs_gpu=needs_gpu,
        micro_batches=micro_batches,
        window=zero.get("zenflow", {}).get("update_interval", 1),
    )


deepspeed_params_row = partial(
    deepspeed_row, stage=3, offload_param={"device": "cpu", "pin_memory": True}
)


def deepspeed_loop(zero: dict[str, Any], micro_batches: int, model: Module, tokens: Tensor) -> Loop:
    import deepspeed

    start_single_rank("nccl" if tokens.is_cuda else "gloo")
    offload = {"device": "cpu", "pin_memory": True}
    config = {
        "train_micro_batch_size_per_gpu": len(tokens) // micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "bf16": {"enabled": True},
        "gradient_clipping": MAX_GRAD_NORM,
        "optimizer": {"type": "AdamW", "params": dict(ADAMW)},
        "zero_optimization": {"offload_optimizer": offload, "overlap_comm": True, **zero},
    }
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step() -> Tensor:
        for batch in tokens.chunk(micro_batches):
            loss = forward(engine, batch)
            engine.backward(loss)
            engine.step()  # which updates only after the last
        return loss.detach()

    # Reflow writes its state in the background, and has no public way to wait for that.
    return Loop(step, optimizer._wait_for_pending_state_updates if "reflow" in zero else nothing)


def start_single_rank(backend: str) -> None:
    """A process group of one. Its store is in memory, and its transports stay on loopback."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)


# Rows run in this order. The peers that take minutes to set up come last.
ROWS = {
    "floor": Row(partial(plain_loop, update=nothing), clips=None, fp32_state=None),
    "shardwise-device": shardwise_row("device"),
    "shardwise-host": shardwise_row("cpu", Traffic(10, "nothing")),
    "shardwise-forward": shardwise_row("cpu", Traffic(10, "forward"), overlap="forward"),
    "shardwise-backward": shardwise_row("cpu", Traffic(10, "both passes"), overlap="backward"),
    "shardwise-grads": shardwise_row(
        "cpu", Traffic(10, "forward", gradient_bytes=2), overlap="forward", offload_grads=True
    ),
    "shardwise-compact": shardwise_row(
        "cpu", Traffic(COMPACT_BYTES, "forward"), precision="compact", overlap="forward"
    ),
    "shardwise-compact-backward": shardwise_row(
        "cpu", Traffic(COMPACT_BYTES, "both passes"), precision="compact", overlap="backward"
    ),
    "shardwise-compact-grads": shardwise_row(
        "cpu",
        Traffic(COMPACT_BYTES, "forward", gradient_bytes=2),
        precision="compact",
        overlap="forward",
        offload_grads=True,
    ),
    "shardwise-disk": shardwise_row("disk", overlap="forward"),
    "shardwise-disk-compact": shardwise_row("disk", precision="compact", overlap="forward"),
    "shardwise-params": shardwise_row("cpu", params="cpu", overlap="forward"),
    "shardwise-params-compact": shardwise_row(
        "cpu", precision="compact", params="cpu", overlap="forward"
    ),
    "shardwise-params-disk": shardwise_row("disk", precision="compact", params="disk"),
    "shardwise-zenflow": zenflow_row("cpu", Traffic(10 / ZENFLOW_WINDOW, "forward")),
    "shardwise-zenflow-disk": zenflow_row("disk"),
    "shardwise-forward-accumulate": accumulating_row(overlap="forward"),
    "shardwise-backward-accumulate": accumulating_row(overlap="backward"),
    "shardwise-grads-accumulate": accumulating_row(overlap="forward", offload_grads=True),
    "shardwise-params-accumulate": accumulating_row(params="cpu", overlap="forward"),
    "shardwise-streaming": streaming_row(),
    "shardwise-streaming-16": streaming_row(precision="compact", micro_batches=16),
    **{key: row for name in PAIRS for key, row in low_rank_rows(name).items()},
    "shardwise-zeroflow": Row(zeroflow_loop, clips=False, fp32_state=None, is_adamw=False),
    "shardwise-sam": Row(sam_loop, is_adamw=False),
    "torch": Row(torch_loop),
    "torch-accumulate": Row(
        partial(torch_loop, micro_batches=MICRO_BATCHES), micro_batches=MICRO_BATCHES
    ),
    "deepspeed-reflow": deepspeed_row(needs_gpu=True, stage=3, reflow={}),
    "deepspeed-offload": deepspeed_row(stage=2),
    "deepspeed-offload-accumulate": deepspeed_row(micro_batches=MICRO_BATCHES, stage=2),
    "deepspeed-zenflow": deepspeed_row(
        needs_gpu=True,
        stage=2,
        overlap_comm=False,
        zenflow={
            "topk_ratio": 0.1,
            "update_interval": ZENFLOW_WINDOW,
            "select_strategy": "step",
            "select_interval": 100,
            "overlap_step": True,
        },
    ),
    "deepspeed-params": deepspeed_params_row(),
    "deepspeed-params-accumulate": deepspeed_params_row(micro_batches=MICRO_BATCHES),
    "deepspeed-disk": deepspeed_row(
        stage=3,
        sub_group_size=10**8,
        offload_optimizer={"device": "nvme", "nvme_path": swap_folder("disk"), "pin_memory": True},
    ),
    "fsdp2-offload": Row(fsdp2_offload_loop),
    "torchao-offload": Row(
        torchao_loop, clips=False, fp32_state=False, packages=("torchao",), needs_gpu=True
    ),
}
# What runs unless rows or suites are named, the most telling first.
MAIN_ROWS = (
    "shardwise-forward",
    "shardwise-compact",
    "shardwise-compact-backward",
    "shardwise-zenflow",
    "shardwise-apollo",
    "shardwise-streaming",
    "shardwise-device",
    "torch",
    "apollo-peer",
    "torchao-offload",
    "fsdp2-offload",
    "shardwise-forward-accumulate",
    "deepspeed-reflow",
    "deepspeed-offload",
    "deepspeed-params-accumulate",
)
