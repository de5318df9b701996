"""Compare a placement's memory with the machine's, and fill what is left over with budgets."""

from dataclasses import dataclass, replace

from shardwise.plan.memory import Memory, peak_memory
from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Tier
from shardwise.plan.reserve import usable_gpu_bytes
from shardwise.plan.tiers import resident_blocks, stored_bytes
from shardwise.schedule.state.allocator import RING_CHUNKS
from shardwise.schedule.state.slices import chunk_bytes

# The share of host memory that a plan may use. The rest covers fragmentation and estimation error.
HOST_SHARE = 0.95
# A host budget is optional, so it leaves more memory to the page cache and other programs.
_HOST_BUDGET_SHARE = 0.8
_BUDGET_UNIT = 1 << 28


@dataclass(frozen=True)
class Fit:
    """A placement, with its estimated memory and the memory that it may take."""

    placement: Placement
    memory: Memory
    usable: dict[str, int]  # the bytes that it may take of "GPU", "host" and, if known, "disk"

    @property
    def needed(self) -> dict[str, int]:
        """The bytes that it takes of each place that it uses, and whose size is known."""
        taken = {"GPU": self.memory.gpu, "host": self.memory.host, "disk": self.memory.disk}
        return {place: taken[place] for place in self.usable if taken[place]}

    @property
    def margins(self) -> dict[str, int]:
        """The usable bytes that are left over in each place, negative where it is short."""
        return {place: self.usable[place] - nbytes for place, nbytes in self.needed.items()}

    @property
    def load(self) -> dict[str, float]:
        """The share of each place's usable bytes that it takes."""
        return {place: n / max(self.usable[place], 1) for place, n in self.needed.items()}

    @property
    def short_of(self) -> list[str]:
        return [place for place, margin in self.margins.items() if margin < 0]

    @property
    def fits(self) -> bool:
        return not self.short_of


def fits_with_budgets(work: Workload, placement: Placement) -> list[Fit]:
    """Return `placement` with its budgets for state filled, and also with resident blocks.

    Those may be slower, since their state crosses PCIe where their weights did.
    """
    fit = _with_state_budgets(work, _fit(work, placement))
    budget = _room_for_blocks(work, fit)
    return [fit, _fit(work, replace(fit.placement, device_budget=budget))] if budget else [fit]


def _fit(work: Workload, placement: Placement) -> Fit:
    machine = work.machine
    usable = {
        "GPU": usable_gpu_bytes(machine, placement),
        "host": int(machine.host_bytes * HOST_SHARE),
        "disk": machine.disk_bytes,
    }
    known = {place: nbytes for place, nbytes in usable.items() if nbytes is not None}
    return Fit(placement, peak_memory(work, placement), known)


def _with_state_budgets(work: Workload, fit: Fit) -> Fit:
    """Fill the free memory of faster tiers with optimizer state, unless `--tier` was given."""
    request, machine, tier = work.request, work.machine, fit.placement.tier
    if request.tier is not None or tier is Tier.DEVICE:
        return fit

    def budget(room: float, placement: Placement) -> int:
        nbytes = _whole_units(room)
        # If all the state fits on the faster tier, the plan for that tier covers the case.
        return nbytes if nbytes and room < stored_bytes(work, placement)[tier] else 0

    if request.host_budget is None and tier is Tier.DISK:
        room = machine.host_bytes * _HOST_BUDGET_SHARE - fit.memory.host
        if nbytes := budget(room / machine.ranks_on_host, fit.placement):
            fit = _fit(work, replace(fit.placement, host_budget=nbytes))
    # The device budget comes second, because state in host memory enlarges the GPU's ring buffer.
    if request.device_budget is None and machine.has_gpu and fit.placement.params is Tier.DEVICE:
        room = fit.usable["GPU"] - fit.memory.gpu
        while nbytes := budget(room, fit.placement):
            filled = _fit(work, replace(fit.placement, device_budget=nbytes))
            if filled.margins["GPU"] >= 0:
                return filled
            room = nbytes + filled.margins["GPU"]  # This budget may enlarge the ring buffer too.
    return fit


def _room_for_blocks(work: Workload, fit: Fit) -> int:
    """Return the GPU's spare bytes as a budget for resident blocks, or 0 if flags place them."""
    request, sizes = work.request, work.footprint
    is_given = (request.params, request.tier, request.device_budget) != (None,) * 3
    if is_given or fit.placement.params is Tier.DEVICE or not work.machine.has_gpu:
        return 0
    # Their state is streamed through a ring buffer, and part of it stays beside them.
    room = fit.usable["GPU"] - fit.memory.gpu - RING_CHUNKS * chunk_bytes("cpu")
    state = sizes.state[fit.placement.precision]
    beside = state.resident + state.with_gradients + state.scratch + state.projections
    ranks = work.machine.ranks
    beside += state.matrices.beside_parameters(ranks, is_streamed=True, on_gpu=True)
    beside += state.matrices.slice_scratch(ranks, on_gpu=True)
    budget = _whole_units(room / (1 + beside / (sizes.weights + sizes.gradients)))
    all_blocks = (sum(sizes.blocks) + sum(sizes.block_gradients)) / work.machine.ranks
    budget = min(budget, _whole_units(all_blocks) + _BUDGET_UNIT)
    return budget if resident_blocks(work, replace(fit.placement, device_budget=budget)) else 0


def _whole_units(nbytes: float) -> int:
    return max(int(nbytes // _BUDGET_UNIT), 0) * _BUDGET_UNIT
