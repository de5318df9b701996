"""What frameworks and commands must know about each optimizer. It loads without torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

#: What torch's AdamW has in each group beside our options, and looks for in a checkpoint.
TORCH_ADAMW = MappingProxyType(
    dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False)
    | {"foreach": None, "fused": None, "decoupled_weight_decay": True}
)
#: What Muon calls these options of AdamW, which trains its other parameters.
ADAMW_IN_MUON = MappingProxyType({"betas": "adamw_betas", "eps": "adamw_eps"})
_ASSUMED_AUTO_INTERVAL = 2


@dataclass(frozen=True)
class Traits:
    """How a training loop must drive an optimizer. Every optimizer class has one as `traits`.

    Args:
        needs_closure: `step` must be given a closure, which it calls several times.
        uses_gradients: If False, no backward runs, and the closure only returns the loss.
        wraps_optimizer: Its first argument is another optimizer, and not the parameters.
        wrapper_options: If one set of keywords builds both, those that are the wrapper's.
    """

    needs_closure: bool = False
    uses_gradients: bool = True
    wraps_optimizer: bool = False
    wrapper_options: tuple[str, ...] = ()

    @property
    def can_update_in_backward(self) -> bool:
        return self.uses_gradients and not self.needs_closure


@dataclass(frozen=True)
class Algorithm:
    """An optimizer that `finetune` and `plan` offer.

    The size of its state is not here: the planner builds it on a meta model, and asks.
    """

    class_name: str  # in `shardwise`; the class itself would make `--help` import torch
    traits: Traits = Traits()
    lr: float = 2e-5  # for `finetune`, unless it is given one
    #: The rate that did best in the quality benchmark, if `lr` is only AdamW's default.
    tuned_lr: float | None = None
    #: Its keywords in `finetune` and `plan`, unless `--optimizer-args` says otherwise.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: From its options, the share of offloaded state that an average step reads and writes back.
    moved_share: Callable[[Mapping[str, Any]], float] = lambda _: 1.0
    #: From the optimizer, how many times an average step runs the model on its batch.
    passes: Callable[[Any], float] = lambda _: 1
    #: From a wrapper, how many of its parameter-sized copies an average step reads, and writes.
    copy_transfers: Callable[[Any], tuple[float, float]] = lambda _: (0, 0)
    #: For `Elementwise`: the class in `torch.optim` that it runs.
    torch_class: str | None = None

    @property
    def can_be_compact(self) -> bool:
        return self.torch_class is None

    @property
    def has_weight_decay(self) -> bool:
        return self.torch_class != "Rprop"


def wrapper_traits(*options: str) -> Traits:
    """Those of an optimizer that wraps another, and has these options of its own."""
    return Traits(needs_closure=True, wraps_optimizer=True, wrapper_options=options)


def named_for_muon(options: Mapping[str, Any]) -> dict[str, Any]:
    """AdamW's `options`, under the names by which Muon takes them."""
    return {ADAMW_IN_MUON.get(name, name): value for name, value in options.items()}


def adamw_group_for_muon(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group whose `lr`, `betas` and `eps` are meant for AdamW, as Muon takes it."""
    return ({"adamw_lr_ratio": 1.0} if "lr" in group else {}) | named_for_muon(group)


def _once_a_window(options: Mapping[str, Any]) -> float:
    interval = options["update_interval"]
    window = 1 / (_ASSUMED_AUTO_INTERVAL if interval == "auto" else int(interval))
    selection = 1 / int(options["select_interval"]) if options["topk_ratio"] else 0
    return window + selection * (1 - window)


def _forwards(zeroflow: Any) -> int:
    queries: int = zeroflow.q
    # A forward with its derivative costs about three.
    if zeroflow.method == "forward_grad":
        return 3 * queries
    measured = queries + 1 if zeroflow.perturbation_mode == "one_side" else 2 * queries
    return measured + (3 if zeroflow.method == "zo_sgd_conserve" else 0)


#: By command-line name.
OPTIMIZERS = {
    "adamw": Algorithm("AdamW"),
    "zenflow": Algorithm("ZenFlow", moved_share=_once_a_window),
    "apollo": Algorithm("Apollo", tuned_lr=3e-4),
    "apollo-mini": Algorithm("ApolloMini", tuned_lr=1e-4),
    "galore": Algorithm("GaLore", tuned_lr=3e-4),
    # With this, one rate suits both the matrices and what takes AdamW.
    "muon": Algorithm("Muon", options={"adjust_lr_fn": "match_rms_adamw"}),
    "lion": Algorithm("Lion", lr=4e-6),
    "zeroflow": Algorithm(
        "ZeroFlow", Traits(needs_closure=True, uses_gradients=False), lr=1e-6, passes=_forwards
    ),
    "sam": Algorithm(
        "SAM",
        wrapper_traits("rho", "adaptive"),
        passes=lambda _: 2,
        copy_transfers=lambda _: (1, 1),
    ),
}

#: None needs less memory or time than AdamW, so `plan` compares one only when it is asked to.
SAM_VARIANTS = {
    "gsam": Algorithm(
        "GSAM", wrapper_traits("rho", "alpha"), passes=lambda _: 2, copy_transfers=lambda _: (3, 2)
    ),
    "looksam": Algorithm(
        "LookSAM",
        wrapper_traits("rho", "k", "alpha"),
        passes=lambda looksam: 1 + 1 / looksam.k,
        copy_transfers=lambda looksam: (2 + 1 / looksam.k, 3 / looksam.k),
    ),
    "cflat": Algorithm(
        "CFlat", wrapper_traits("rho", "lamb"), passes=lambda _: 4, copy_transfers=lambda _: (6, 4)
    ),
    "gam": Algorithm(
        "GAM",
        wrapper_traits(
            "rho", "norm_rho", "grad_beta_1", "grad_beta_2", "grad_beta_3", "grad_gamma"
        ),
        passes=lambda _: 4,
        copy_transfers=lambda _: (10, 4),
    ),
}

#: Torch's element-wise optimizers. `plan` compares them only when it is asked for one.
TORCH_OPTIMIZERS = {
    name.lower(): Algorithm("Elementwise", lr=lr, torch_class=name)
    for lr, names in (
        (Algorithm.lr, ("Adam", "Adamax", "NAdam", "RAdam", "Adagrad", "RMSprop", "Rprop")),
        (1e-3, ("SGD", "ASGD", "Adadelta")),  # whose steps shrink with the gradient
    )
    for name in names
}
#: Every name that `--optimizer` takes. No name from a user's file is ever imported.
NAMED_OPTIMIZERS = OPTIMIZERS | SAM_VARIANTS | TORCH_OPTIMIZERS
