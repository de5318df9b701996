"""The training step's rows beside the floor and the PCIe limit, for as long as there is time."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.gpu_check import targets
from benchmarks.gpu_check.stage import Allowance, Outcome
from benchmarks.isolation import call_in_child
from benchmarks.options import Options
from benchmarks.processes import describe_exit
from benchmarks.report import Result, Table
from benchmarks.rows.training_step import ROWS
from benchmarks.suites.training_step import FLOOR, run_rows

# A row's imports, model and warm-up alone take about this long.
LEAST_SECONDS = 15
OUT_OF_TIME = {"status": "skipped", "reason": "the check's time ran out"}
# The check fails if it is asked for one of these and does not get to it.
REQUIRED = {
    FLOOR,
    targets.STREAMING_TARGET.row,
    *(target.row for target in targets.TARGETS if target.against in targets.RATIOS),
}


def run_streaming(allowance: Allowance, options: Options) -> Iterator[Outcome]:
    """Block streaming at 8B on a capped GPU. Its floor is not capped."""
    target = targets.STREAMING_TARGET
    options = replace(
        options,
        size=target.size if options.size == targets.REFERENCE_SIZE else options.size,
        gpu_memory=targets.STREAMING_GPU_BYTES,
        time_limit=math.ceil(allowance.seconds_left()),
    )
    return run(allowance, [target.row], options, [target])


def run(
    allowance: Allowance,
    names: Sequence[str],
    options: Options,
    goals: Sequence[targets.Target] = targets.TARGETS,
) -> Iterator[Outcome]:
    def isolate(measure: Callable[..., Result], *arguments: Any) -> Result:
        if (left := allowance.seconds_left()) < LEAST_SECONDS:
            return dict(OUT_OF_TIME)
        print(f"\n== {measure.__name__}{arguments}", file=allowance.log, flush=True)
        seconds = min(left, options.time_limit)
        result = call_in_child(seconds, allowance.log, measure, *arguments)
        was_cut = seconds == left and result.get("reason") == describe_exit(None, seconds)
        return result | OUT_OF_TIME if was_cut else result

    for table in run_rows(names, options, isolate):
        if table.name == "training-step":
            yield judge(table, options.size, goals)


def judge(table: Table, size: str, goals: Sequence[targets.Target] = targets.TARGETS) -> Outcome:
    rows, rates = table.rows, table.facts["pcie"]
    failures = [] if rates["status"] == "ok" else [f"the PCIe measurement: {rates['reason']}"]
    failures += [f"{name}: {why}" for name in rows if (why := trouble(name, rows))]
    judged = targets.verdicts(rows, size, goals)
    counts = Counter(each["verdict"] for each in judged)
    return Outcome(
        "targets: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items()),
        failures,
        tables=[table.markdown(), targets.markdown(judged)],
        details={"pcie": rates, "rows": rows, "targets": judged},
    )


def trouble(name: str, rows: dict[str, Result]) -> str | None:
    """A peer's failure is a finding, not an error."""
    row, floor = rows[name], rows[FLOOR]
    if name != FLOOR and not name.startswith("shardwise"):
        return None
    if row["status"] != "ok":
        return row["reason"] if row["status"] == "failed" or name in REQUIRED else None
    # The batch repeats, so a fast row that updates nothing, or makes NaNs, shows here.
    # ZeroFlow learns too slowly to tell, and further micro-batches are other tokens.
    is_comparable = name not in (FLOOR, "shardwise-zeroflow") and ROWS[name].micro_batches == 1
    if is_comparable and floor["status"] == "ok" and not row["loss"] < floor["loss"]:
        return f"its loss is {row['loss']:.3f}, and the untrained model's {floor['loss']:.3f}"
    return None
