"""Holds a wrapper's gradients and saved weights on a tier, and computes with them on all ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shardwise import kernels
from shardwise.kernels import Combination, ProductsBatch, SquaresBatch
from shardwise.kernels.noise import key_of, noise_seed
from shardwise.parallel.collectives import share_rows, sum_over_shards
from shardwise.schedule.passes.sweeps import LATEST, Rows, Sweep, Sweeper
from shardwise.schedule.rule import Needs, ParamInfo, Rule, State
from shardwise.schedule.runner import StepRunner
from shardwise.schedule.settings import Groups, Settings
from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.step import norms
from shardwise.schedule.step.batch import Batch
from shardwise.storage import paging
from shardwise.storage.policy import Storage

#: A linear combination: by the name of each gradient, its factor.
Terms = Mapping[str, float]
SAVED = "saved"


class _Declaration(Rule):
    """Declares the tensors. No update ever runs."""

    def __init__(self, names: Collection[str], grad_dtype: torch.dtype | None) -> None:
        self._names, self._grad_dtype = names, grad_dtype

    def needs(self, params: Sequence[ParamInfo]) -> Sequence[Needs]:
        def state(name: str, dtype: torch.dtype) -> State:
            return State(dtype if name == SAVED else self._grad_dtype or dtype)

        return [
            Needs({name: state(name, p.dtype) for name in self._names}, keeps_master_extra=False)
            for p in params
        ]


class PassRunner(StepRunner):
    """Works beside a base optimizer, whose parameters and gradients it reads and writes.

    Every pass leaves its gradient where the base optimizer would look for it, and there it is
    named `LATEST`. A parameter that had no gradient in a pass counts as zeros in it. Each method
    returns once its work is over.

    Args:
        names: The tensors to hold for each parameter. `move` needs `SAVED` among them.
        lasting: More of them, which keep their values from step to step.
        base: The base optimizer's runner, if it is one of shardwise's.
    """

    def __init__(
        self,
        names: Collection[str],
        lasting: Collection[str],
        storage: Storage,
        model: nn.Module,
        groups: Callable[[], Groups],
        base: StepRunner | None,
    ) -> None:
        self._offloads = bool(base and base.settings.offload_grads)
        # With a limit, offloaded parameters' gradients are measured before they leave the GPU.
        settings = Settings(storage, max_grad_norm=None if self._offloads else math.inf)
        rule = _Declaration((*names, *lasting), base.settings.grad_dtype if base else None)
        super().__init__(rule, settings, model, groups, (), is_secondary=True)
        self.names, self.lasting = names, lasting
        self._base, self._sweeper = base, Sweeper()
        self._latest = Batch()
        self._grads: dict[ParamState, Tensor] = {}  # of `LATEST`, unless it is offloaded
        self._filled: dict[str, set[ParamState]] = {}
        self._moved: set[ParamState] = set()

    def _try_rule(self) -> None:
        """There is no update to try."""

    def collect(self) -> None:
        """Find the gradients of the pass that has just run. The base optimizer must be bound."""
        self.bind()
        self._sweeper.follow(list(self._in_order()))
        holder, groups = self._base or self, self._groups()
        with torch.no_grad():
            self._latest = holder.gradients.collect(groups, [{}] * len(groups), holder.param_states)
        holder.synchronize()
        own = [self.param_states[id(state.param)] for state in self._latest.param_states]
        pairs = zip(own, self._latest.grads, strict=True)
        self._grads = {state: grad for state, grad in pairs if grad is not None}
        self._filled |= {LATEST: set(own)}
        self._filled |= {name: set(self.param_states.values()) for name in self.lasting}

    def release(self) -> None:
        """Let go of `LATEST`, so that clearing the gradients frees their memory."""
        self._latest, self._grads, self._filled[LATEST] = Batch(), {}, set()

    @torch.no_grad()
    def squared_norm(self, *, times_weights: bool = False) -> float:
        """That of `LATEST`, or of its element-wise product with the weights."""
        squares = norms.measure(self._latest, _times_weight if times_weights else None)
        return norms.to_host(squares).sum().item()

    def inner_products(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """The inner product of each pair of named gradients, in fp64, from one read of each."""
        both = [self._filled[left] & self._filled[right] for left, right in pairs]
        states = self._ordered(both)
        tiles = {state: state.squares.new_zeros(len(pairs), len(state.squares)) for state in states}

        def multiply(bucket: list[Rows]) -> None:
            batch = ProductsBatch([], [], [], [])
            for rows in bucket:
                for index, (left, right) in enumerate(pairs):
                    if rows.state in both[index]:
                        batch.lefts.append(rows.tensors[left])
                        batch.rights.append(rows.tensors[right])
                        batch.tiles.append(rows.state.tile)
                        batch.outs.append(rows.tiles_of(tiles[rows.state][index]))
            kernels.backend_for(bucket[0].state.device).sum_products(batch)

        self._sweep(states, multiply, reads={name for pair in pairs for name in pair})
        alike = defaultdict(list)
        for state in states:
            alike[state.spec.layout.sharding, state.pipeline].append(tiles[state])
        partials = [(torch.cat(parts, dim=1).sum(dim=1), key[0]) for key, parts in alike.items()]
        zeros = torch.zeros(len(pairs), dtype=torch.float64, device="cpu")
        return sum((total.cpu() for total in sum_over_shards(partials)), zeros).tolist()

    def store(self, name: str, terms: Terms) -> None:
        """Set one of the held tensors to a linear combination."""
        states = self._ordered(self._filled[each] for each in (*terms, *{name} & {*self.lasting}))

        def write(bucket: list[Rows]) -> None:
            for rows in bucket:
                _combine(self._present(rows, terms), rows.tensors[name])

        self._sweep(states, write, reads=terms, writes={name})
        self._filled[name] = set(states)

    def hand_over(self, terms: Terms) -> None:
        """Make a linear combination the gradient that the base optimizer's next step uses."""
        states = self._ordered(self._filled[name] for name in terms if name not in self.lasting)
        for state in states:
            if not self._offloads and state not in self._grads:
                state.param.grad = torch.zeros_like(state.param)
                self._grads[state] = state.local_gradient(state.param.grad)

        def write(bucket: list[Rows]) -> None:
            for rows in bucket:
                _combine(self._present(rows, terms), rows.tensors[LATEST])
            if self._offloads:
                squares = SquaresBatch(
                    [rows.tensors[LATEST] for rows in bucket],
                    [rows.state.tile for rows in bucket],
                    [rows.tiles_of(self._of_base(rows.state).squares) for rows in bucket],
                )
                kernels.backend_for(bucket[0].state.device).sum_squares(squares)

        self._sweep(states, write, reads=terms, writes={LATEST})
        with torch.no_grad():
            for state in states:
                self._publish(state)

    def move(
        self, terms: Terms, factor: float, *, further: bool, times_squares: bool, keep: str | None
    ) -> None:
        """Add `factor` times a linear combination to the weights, until `restore`.

        Args:
            further: Start from where the last move ended, and not from the original weights.
            times_squares: Multiply it, element-wise, by the squares of the weights.
            keep: Also store `LATEST` under this name, which saves reading it again.
        """
        moved, rewound = set(self._moved), set() if further else set(self._moved)
        kept = self._filled[LATEST] if keep else set()
        states = self._ordered([rewound, kept, *(self._filled[name] for name in terms)])
        saves = not moved.issuperset(states)
        # No count of steps is saved, but the factor is as good a seed for rounding 16-bit weights.
        key = key_of(factor.hex())

        scaled = {name: factor * each for name, each in terms.items()}

        def write(bucket: list[Rows]) -> None:
            for rows in bucket:
                with _writing_weight(rows) as weight:
                    if rows.state not in moved:
                        rows.tensors[SAVED].copy_(weight)
                    start = rows.tensors[SAVED] if rows.state in rewound else weight
                    steps = self._present(rows, scaled)
                    if times_squares:
                        steps = [(start.float().square().mul_(each), f) for each, f in steps]
                    # The weights come last, so that gradients which nearly cancel keep their bits.
                    _combine([*steps, (start, 1.0)], weight, noise_seed(key, rows.row_slice.origin))
                if keep and rows.state in kept:
                    rows.tensors[keep].copy_(rows.tensors[LATEST])

        reads = {*terms, *[SAVED] * bool(rewound or (moved and saves))}
        writes = {SAVED} if saves else set()
        if keep:
            reads.add(LATEST)
            writes.add(keep)
            self._filled[keep] = kept
        with self._failure.recording():
            self._moved.update(states)
            self._write_weights(states, write, reads, writes)

    def restore(self) -> None:
        """Put back, bit for bit, the weights from before the first `move`."""

        def write(bucket: list[Rows]) -> None:
            for rows in bucket:
                with _writing_weight(rows) as weight:
                    weight.copy_(rows.tensors[SAVED])

        if states := self._ordered([self._moved]):
            with self._failure.recording():
                self._moved = set()
                self._write_weights(states, write, [SAVED], [])

    def _ordered(self, sets: Iterable[set[ParamState]]) -> tuple[ParamState, ...]:
        """Their union, in the order of the groups, which is the same on every rank."""
        union = set().union(*sets)
        return tuple(state for state in self._in_order() if state in union)

    def _present(self, rows: Rows, terms: Terms) -> list[tuple[Tensor, float]]:
        names = (name for name in terms if rows.state in self._filled[name])
        return [(rows.tensors[name], terms[name]) for name in names]

    def _of_base(self, state: ParamState) -> ParamState:
        assert self._base
        return self._base.param_states[id(state.param)]

    def _sweep(
        self,
        states: tuple[ParamState, ...],
        work: Callable[[list[Rows]], None],
        reads: Collection[str],
        writes: Collection[str] = (),
    ) -> None:
        self._failure.check()
        uses_latest = LATEST in reads or LATEST in writes
        uses_sums = uses_latest and self._offloads
        sums = tuple(self._of_base(state).grad_sum if uses_sums else None for state in states)
        sweep = Sweep(states, sums, frozenset(reads), frozenset(writes))
        with self._failure.recording():
            self._sweeper.start(sweep, self._grads if uses_latest else {}, work)
            self.drain()
        self._failure.check()

    def _write_weights(
        self,
        states: tuple[ParamState, ...],
        work: Callable[[list[Rows]], None],
        reads: Collection[str],
        writes: Collection[str],
    ) -> None:
        # Kernels write by address; this tells autograd and FSDP2 that the weights have changed.
        torch.autograd.graph.increment_version([state.param for state in states])
        self._sweep(states, work, reads, writes)
        self._zero1.start(states)
        self.synchronize()
        torch.clear_autocast_cache()  # which has casts of the earlier weights

    def _publish(self, state: ParamState) -> None:
        """Let the base optimizer see a gradient whose local rows were written by address."""
        if self._offloads:
            grad_sum = self._of_base(state).grad_sum
            assert grad_sum
            grad_sum.mark_filled()
            return
        grad, written, layout = state.param.grad, self._grads[state], state.spec.layout
        assert grad is not None
        if not (local := layout.local(grad)).is_contiguous():
            local.copy_(written)
        torch.autograd.graph.increment_version(local)  # which discards a norm from backward
        # At ZeRO stage 1, an optimizer of torch's updates all the rows on every rank.
        if self._base is None and layout.sharding and layout.sharding.zero1_group:
            share_rows([grad], layout.sharding.mesh.get_group(layout.sharding.dim))


def _times_weight(grad: Tensor, weight: Tensor) -> Tensor:
    return grad * weight.float()  # fp16 would underflow


@contextmanager
def _writing_weight(rows: Rows) -> Iterator[Tensor]:
    """The slice's weights as a contiguous tensor."""
    weight = rows.row_slice.weight
    if rows.state.is_mapped:
        paging.fault_in(weight, writing=True)
    if rows.state.is_contiguous:
        yield weight
    else:
        copy = weight.contiguous()
        yield copy.view(rows.row_slice.shape)
        weight.copy_(copy)


def _combine(terms: Sequence[tuple[Tensor, float]], out: Tensor, seed: int | None = None) -> None:
    """Add the terms up in fp32, and round once: with a `seed`, stochastically."""
    if not terms:
        out.zero_()
    elif len(terms) == 1 and terms[0][1] == 1:
        out.copy_(terms[0][0])
    else:
        tensors, factors = zip(*terms, strict=True)
        kernels.backend_for(out.device).combine([Combination(out, tensors, factors, seed)])
