"""Imported once by the server that forks the ranks, so that none imports or compiles for itself."""

import torch
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp
import transformers.modeling_utils  # noqa: F401

import shardwise as sw
from support.training import run

torch.set_num_threads(1)
for dtype in (torch.float32, torch.bfloat16):
    for precision in ("exact", "compact"):
        run(dtype, steps=1, max_grad_norm=1.0, storage=sw.Storage(precision=precision))
    run(dtype, steps=1, optimizer_class=sw.ZenFlow)
    run(dtype, steps=1, optimizer_class=sw.ZeroFlow, method="zo_adam")
    for rounding in ("remainder", "stochastic"):
        for low_rank in (sw.Apollo, sw.GaLore):
            run(dtype, steps=1, optimizer_class=low_rank, rank=4, rounding=rounding)
