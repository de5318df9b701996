"""The step times that the reference jobs should reach, and whether it did."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.report import Result, align

REFERENCE_SIZE, STREAMING_SIZE = "3b", "8b"
FLOOR, LIMIT = "the floor", "the PCIe limit"
RATIOS = {FLOOR: "times_floor", LIMIT: "times_pcie_limit"}


@dataclass(frozen=True)
class Target:
    """`row` takes at most so many times the step of `against`: a key of `RATIOS`, or a peer."""

    row: str
    against: str
    at_most: float = 1.0
    size: str = REFERENCE_SIZE

    def ratio(self, rows: dict[str, Result]) -> float | None:
        own, peer = rows.get(self.row, {}), rows.get(self.against, {})
        if own.get("status") != "ok":
            return None
        if self.against in RATIOS:
            return own.get(RATIOS[self.against])
        return own["step_seconds"] / peer["step_seconds"] if peer.get("status") == "ok" else None


# A peer stands against the row that keeps its state alike: where, how exactly, and if clipped.
TARGETS = (
    Target("shardwise-forward", LIMIT, 1.1),
    Target("shardwise-compact", FLOOR, 1.3),
    Target("shardwise-compact-backward", FLOOR, 1.1),
    Target("shardwise-zenflow", FLOOR, 1.25),
    Target("shardwise-apollo", FLOOR, 1.07),
    Target("shardwise-device", "torch"),
    Target("shardwise-forward", "fsdp2-offload"),
    Target("shardwise-forward", "deepspeed-offload"),
    Target("shardwise-forward", "deepspeed-reflow"),
    Target("shardwise-zenflow", "deepspeed-zenflow"),
    Target("shardwise-compact-backward", "torchao-offload"),
    Target("shardwise-apollo", "apollo-peer"),
    Target("shardwise-streaming", "deepspeed-params-accumulate"),
)
#: For block streaming on a GPU that is capped at `STREAMING_GPU_BYTES`.
STREAMING_TARGET = Target("shardwise-streaming-16", FLOOR, 1.1, STREAMING_SIZE)
STREAMING_GPU_BYTES = 24 << 30


def verdicts(
    rows: dict[str, Result], size: str, targets: Sequence[Target] = TARGETS
) -> list[Result]:
    judged = []
    for target in targets:
        if (ratio := target.ratio(rows)) is None:
            verdict = "not measured"
        elif size != target.size:
            verdict = f"only for {target.size}"
        else:
            verdict = "met" if ratio <= target.at_most else "missed"
        judged.append({**vars(target), "ratio": ratio, "verdict": verdict})
    return judged


def markdown(judged: list[Result]) -> str:
    lines = [["Row", "Against", "At most", "Measured", "Verdict"]]
    for each in judged:
        ratio = "" if each["ratio"] is None else f"{each['ratio']:.3f}x"
        lines.append([each["row"], each["against"], f"{each['at_most']}x", ratio, each["verdict"]])
    return f"Targets for the step time.\n\n{align(lines)}"
