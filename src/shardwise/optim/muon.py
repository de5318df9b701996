"""Muon (Jordan et al., 2024): a matrix moves along its orthogonalized momentum."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from numbers import Real
from types import MappingProxyType
from typing import Any, Literal, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardwise.kernels.products import multiplies_bfloat16
from shardwise.optim.adamw import AdamWRule
from shardwise.optim.base import CommonKeywords, Optimizer
from shardwise.optim.checks import require_count, require_flag, require_number
from shardwise.optim.registry import ADAMW_IN_MUON, adamw_group_for_muon
from shardwise.optim.targets import embedding_weight_ids
from shardwise.schedule.rule import Chunk, Needs, Options, ParamInfo, Rule, State

_MOST_NS_STEPS = 99  # as in torch


def orthogonalize(matrix: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Bring the singular values of a bf16 matrix, or of each in a stack, near 1.

    It takes Newton-Schulz steps, and overwrites `matrix`.
    """
    a, b, c = coefficients
    # A bf16 product adds in fp32 and rounds once. Without hardware for it, doing just that is far
    # faster than torch's emulation.
    dtype = torch.bfloat16 if multiplies_bfloat16(matrix.device) else torch.float32

    def rounded(values: Tensor) -> Tensor:
        return values.bfloat16().to(dtype)

    add_product = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    wide = matrix.mT if is_tall else matrix
    wide = rounded(wide.div_(wide.norm(dim=(-2, -1), keepdim=True).clamp(min=eps)))
    for _ in range(steps):
        gram = rounded(wide @ wide.mT)
        gram = rounded(add_product(gram, gram, gram, beta=b, alpha=c))
        wide = rounded(add_product(wide, gram, wide, beta=a))
    return wide.mT if is_tall else wide


def _for_adamw(options: Options) -> Options:
    own = {name: options[key] for name, key in ADAMW_IN_MUON.items()}
    return {**options, **own, "lr": options["lr"] * options["adamw_lr_ratio"]}


class MuonRule(AdamWRule):
    """What is not taken as a matrix gets AdamW."""

    matrix_state = MappingProxyType({"momentum_buffer": State(torch.float32, codes=torch.int8)})
    matrix_dtype = torch.bfloat16
    takes_stacks = True
    fixed_options = ("use_muon",)
    torch_options = MappingProxyType({})

    def is_matrix(self, param: ParamInfo) -> bool:
        chosen = param.options["use_muon"]
        return super().is_matrix(param) if chosen is None else bool(chosen)

    def direction(
        self, grad: Tensor, state: dict[str, Tensor], group: Options, step: int
    ) -> Tensor:
        average = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
        return grad.lerp_(average, group["momentum"]) if group["nesterov"] else average

    def transform_matrix(self, matrix: Tensor, group: Options, step: int) -> Tensor:
        return orthogonalize(matrix, group["ns_coefficients"], group["ns_steps"], group["eps"])

    def matrix_lr(self, shape: torch.Size, group: Options) -> float:
        lr: float = group["lr"]
        if group["adjust_lr_fn"] == "match_rms_adamw":
            return lr * 0.2 * math.sqrt(max(shape))
        return lr * math.sqrt(max(1, shape[0] / shape[1]))

    def needs(self, params: Sequence[ParamInfo]) -> Sequence[Needs]:
        # Torch's Muon counts no steps.
        return [
            each._replace(needs_step=False) if each.matrix_shape else each._replace(is_fused=True)
            for each in Rule.needs(self, params)
        ]

    def apply(self, chunk: Chunk) -> None:
        own = {u: replace(u, options=_for_adamw(u.options)) for u in set(chunk.updates)}
        super().apply(replace(chunk, updates=[own[update] for update in chunk.updates]))

    def check(self, options: Options) -> None:
        for name in ("lr", "eps", "adamw_eps", "adamw_lr_ratio"):
            require_number(name, options[name])
        require_number("momentum", options["momentum"], at_most=1)
        require_flag("nesterov", options["nesterov"])
        require_count("ns_steps", options["ns_steps"], least=0)
        if options["ns_steps"] > _MOST_NS_STEPS:
            raise ValueError(f"ns_steps must be at most {_MOST_NS_STEPS}")
        if not (
            isinstance(abc := options["ns_coefficients"], tuple | list)
            and len(abc) == 3
            and all(isinstance(each, Real) and math.isfinite(each) for each in abc)
        ):
            raise ValueError(f"ns_coefficients must be three finite numbers, not {abc!r}")
        if (adjust := options["adjust_lr_fn"]) not in (None, "original", "match_rms_adamw"):
            raise ValueError(
                f"adjust_lr_fn must be None, 'original' or 'match_rms_adamw', not {adjust!r}"
            )
        if options["use_muon"] is not None:
            require_flag("use_muon, unless None,", options["use_muon"])
        if "betas" in options:
            raise ValueError("Muon has momentum, and adamw_betas for AdamW's part, but no betas")
        super().check(_for_adamw(options))


class Muon(Optimizer):
    """`torch.optim.Muon` for the hidden matrices, and AdamW for the other parameters.

    Given `model=`, embeddings, heads and vectors get AdamW. Without it, only vectors do. A group
    chooses for itself with `"use_muon": True` or `False`. A 3-D weight is a stack of matrices, as
    of experts, and a convolution's is one matrix with a row for each filter.

    Args:
        params: The parameters to train, or groups of them.
        lr: The learning rate.
        weight_decay: The decoupled weight decay.
        momentum: The decay rate of the gradient's average.
        nesterov: Whether that average is mixed once more with the gradient.
        ns_coefficients: The coefficients of the Newton-Schulz polynomial.
        eps: The least norm by which a matrix is divided.
        ns_steps: The number of Newton-Schulz steps.
        adjust_lr_fn: For an A x B matrix, None or "original" multiplies the rate by
            sqrt(max(1, A / B)). "match_rms_adamw" multiplies it by 0.2 * sqrt(max(A, B)), so that a
            rate that suits AdamW suits Muon too.
        adamw_lr_ratio: AdamW's learning rate, as a multiple of `lr`. It does not scale the `lr`
            that a group with `"use_muon": False` gives for itself.
        adamw_betas, adamw_eps: AdamW's `betas` and `eps`. A group with `"use_muon": False` may
            give them under those names.
        **common: The keywords of `Optimizer`, such as `storage`, `max_grad_norm` and `overlap`.

    Example:
        >>> optimizer = sw.Muon(
        ...     model.parameters(), lr=1e-4, adjust_lr_fn="match_rms_adamw", model=model
        ... )
        >>> model(batch).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
        *,
        adamw_lr_ratio: float = 1.0,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        **common: Unpack[CommonKeywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "adamw_lr_ratio": adamw_lr_ratio,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
            "use_muon": None,
        }
        super().__init__(params, MuonRule(), defaults, **common)
        trained = (param.requires_grad for group in self.param_groups for param in group["params"])
        if not any(needs.matrix_shape for needs in compress(self.step_runner.needs(), trained)):
            warnings.warn(
                "Muon found no hidden matrix, and so is plain AdamW: put those that it should "
                'orthogonalize in a group with "use_muon": True',
                stacklevel=2,
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and param_group.get("use_muon") is False:
            param_group = adamw_group_for_muon(param_group)
        super().add_param_group(param_group)

    def _check_step(self) -> None:
        """Without `model=`, refuse to orthogonalize an embedding unless its group asks for it."""
        if self.step_runner.model is not None:
            return
        new = {
            key: state.spec.name
            for key, state in self.step_runner.param_states.items()
            if not state.step and state.spec.needs.matrix_shape and state.param.grad is not None
            if self.param_groups[state.group]["use_muon"] is None
        }
        if embeddings := new and embedding_weight_ids() & new.keys():
            raise ValueError(
                f"{min(new[key] for key in embeddings)} is an embedding, which Muon does not suit. "
                "Pass model=, so that embeddings and heads get AdamW, or say in each group whether "
                'to "use_muon"'
            )
