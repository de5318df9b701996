"""The check for a real GPU runs where it must, and says when something is wrong."""

import json
import os
import site
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest
import torch

# The benchmarks are not part of the installed package.
sys.path.insert(0, str(Path(__file__).parent.parent))

import simulated_gpu
from benchmarks.checkout import REPOSITORY
from benchmarks.gpu_check import cli, speed, targets
from benchmarks.gpu_check import tests as sample
from benchmarks.gpu_check.results import Entry, Results
from benchmarks.gpu_check.stage import Allowance, Outcome
from benchmarks.options import Options
from benchmarks.outcome import failed
from benchmarks.report import Table
from benchmarks.rows.training_step import MAIN_ROWS
from benchmarks.suites import training_step

MISSING = ("shardwise", "datasets", "tensorboardX")


def bare_python(folder):
    """An environment with this one's packages, but for `MISSING`."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    entries = {e.name: e for home in site.getsitepackages() for e in Path(home).glob("*")}
    for name, entry in entries.items():
        if not any(missing.lower() in name.lower() for missing in MISSING):
            (packages / name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.mark.gpu
@pytest.mark.timeout(1200)
def test_rehearsal_from_a_bare_checkout(tmp_path):
    python, out = bare_python(tmp_path / "venv"), tmp_path / "out"
    found = f"from importlib.util import find_spec; exit(any(map(find_spec, {MISSING})))"
    subprocess.run([python, "-I", "-c", found], check=True)
    command = [python, "-m", "benchmarks.gpu_check", "--out", out, "--time-limit", "4800"]
    command += ["--size", "tiny", "--steps", "1", "--rows", "shardwise-forward", "--tests"]
    command += [
        "tests/optimizer/test_against_torch.py::test_pruned_and_reloaded_weights_stay_as_set"
    ]
    variables = os.environ | simulated_gpu.child_settings(gpus=1)
    done = subprocess.run(command, cwd=REPOSITORY, env=variables, capture_output=True, text=True)

    logs = [log.read_text()[-3000:] for log in out.glob("*.log")]
    assert done.returncode == 0, "\n".join([done.stdout, done.stderr, *logs])
    assert done.stdout.startswith((out / "summary.md").read_text().strip())
    stages = json.loads((out / "results.json").read_text())["stages"]
    doctor, finetune, tests, speed = (stage["details"] for stage in stages.values())
    assert any(finding["device"] == "cuda:0" for finding in doctor["findings"])
    assert finetune["loss_after"] < finetune["loss_before"]
    assert finetune["finetune"]["options"]["tier"] == "cpu"
    assert {test["outcome"] for test in tests.values()} == {"passed"}
    row = speed["rows"]["shardwise-forward"]
    assert speed["targets"][0]["ratio"] == row["step_seconds"] / row["pcie_limit_seconds"]


@pytest.mark.gpu
def test_the_rows_that_the_rehearsal_leaves_out_train_on_the_device():
    names = ["floor", *(name for name in MAIN_ROWS if name.startswith(("shardwise", "torch")))]
    names.remove("torchao-offload")
    rows = {
        name: {"status": "ok", **training_step.measure(name, "tiny", 1, None)} for name in names
    }
    assert all(row["peak_gpu_bytes"] for row in rows.values())
    assert [speed.trouble(name, rows) for name in names] == [None] * len(names)


@pytest.mark.gpu
def test_the_streaming_stage_runs_its_row_on_a_capped_gpu(tmp_path, monkeypatch):
    caps = []

    def in_this_process(_, __, measure, *arguments):
        return {"status": "ok", **measure(*arguments)}

    monkeypatch.setattr(speed, "call_in_child", in_this_process)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", caps.append)
    with (tmp_path / "log").open("w") as log:
        allowance = Allowance(time.monotonic() + 600, log)
        *_, last = speed.run_streaming(allowance, Options("tiny", steps=1))
    assert not last.failures
    assert caps == [min((24 << 30) / torch.cuda.mem_get_info()[1], 1.0)]
    (target,), rows = last.details["targets"], last.details["rows"]
    floor, streamed = (row["step_seconds"] for row in rows.values())
    assert (target["ratio"], target["verdict"]) == (streamed / (16 * floor), "only for 8b")


def test_it_goes_on_past_a_failure_and_saves_as_it_goes(tmp_path):
    def saved():
        return json.loads((tmp_path / "results.json").read_text())["stages"]

    def broken(_):
        yield Outcome("half done", details={"kept": 1})
        assert saved()["doctor"]["status"] == "unfinished"
        raise KeyError("findings")

    def sound(allowance):
        deadlines.append(allowance.deadline)
        yield Outcome("fine")

    deadlines, started = [], time.monotonic()
    stages = {"doctor": broken, "finetune": sound, "tests": sound}
    results = Results(tmp_path, {}, {name: Entry() for name in stages})
    cli.run_stages(stages, results, started, 480)

    assert [stage["status"] for stage in saved().values()] == ["failed", "ok", "ok"]
    assert saved()["doctor"]["details"] == {"kept": 1}
    assert "  - KeyError: 'findings'" in (tmp_path / "summary.md").read_text()
    assert not results.is_ok
    assert deadlines[0] <= time.monotonic() + cli.STAGE_SECONDS["finetune"]
    assert deadlines[1] == started + 480 - cli.SPARE_SECONDS

    cli.run_stages({"tests": sound}, results, started - 480, 480)
    assert saved()["tests"]["failures"] == ["no time was left for it"]


def test_the_sample_starts_with_hardware_and_then_varies(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = hardware")
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    (tmp_path / "test_some.py").write_text(
        """
import pytest
cases = pytest.mark.parametrize("case", range(3))
started = []

@cases
def test_many(case, request):
    started.append(case)
    if len(started) == 2:
        request.config.option.start_until = 0

def test_wrong():
    assert 1 == 2

@cases
@pytest.mark.hardware
def test_real(case):
    pass
"""
    )
    outcomes = tmp_path / "outcomes.jsonl"
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.gpu_check.sampling", tmp_path]
    command += ["--disable-plugin-autoload", "--continue-on-collection-errors"]
    command += ["--start-until=inf", f"--outcomes={outcomes}"]
    status = subprocess.run(command, cwd=REPOSITORY, capture_output=True).returncode

    tests = sample.read_outcomes(outcomes)
    names = [test.rpartition("test_")[2].partition("[")[0] for test in tests]
    assert names[:4] == ["broken.py", "real", "real", "real"]
    assert sorted(names[4:6]) == ["many", "wrong"]
    outcome = sample.judge(tests, status)
    assert outcome.summary == "5 passed, 2 failed, 1 not reached"
    assert outcome.failures == ["test_broken.py failed", "test_some.py::test_wrong failed"]
    assert "assert 1 == 2" in outcome.details["test_some.py::test_wrong"]["text"]


@pytest.mark.parametrize(
    ("outcomes", "age", "status", "failures"),
    [
        (["passed", "not reached"], 0, 0, []),
        (["skipped", "not reached"], 0, 0, ["no test passed"]),
        ([], 0, 4, ["pytest exited with status 4"]),
        (["passed", "unfinished"], 0, None, []),
        (["passed", "unfinished"], 61, None, ["test_1 hung"]),
        (["passed"], 0, None, ["pytest ran out of time outside any test, and was killed"]),
    ],
)
def test_a_sample_that_shows_nothing_or_hangs_fails(outcomes, age, status, failures, tmp_path):
    with (path := tmp_path / "outcomes.jsonl").open("w") as file:
        for index, outcome in enumerate(outcomes):
            record = {"test": f"test_{index}", "outcome": outcome, "time": time.monotonic() - age}
            print(json.dumps(record), file=file)
        file.write('{"test": "cut sho')
    assert sample.judge(sample.read_outcomes(path), status).failures == failures


def measured(seconds, loss=9.0, **figures):
    return {"status": "ok", "step_seconds": seconds, "loss": loss, **figures}


def test_targets_are_met_missed_or_not_measured():
    rows = {
        "shardwise-forward": measured(1.2, times_floor=2.4, times_pcie_limit=1.09),
        "shardwise-compact": measured(0.66, times_floor=1.32),
        "shardwise-zenflow": failed("out of memory"),
        "fsdp2-offload": measured(3.0),
        "deepspeed-reflow": measured(1.0),
    }

    def verdicts(size):
        judged = (each for each in targets.verdicts(rows, size) if each["ratio"])
        return [(each["against"], round(each["ratio"], 2), each["verdict"]) for each in judged]

    assert verdicts("3b") == [
        ("the PCIe limit", 1.09, "met"),
        ("the floor", 1.32, "missed"),
        ("fsdp2-offload", 0.4, "met"),
        ("deepspeed-reflow", 1.2, "missed"),
    ]
    assert {verdict for *_, verdict in verdicts("1b")} == {"only for 3b"}
    assert {target.row for target in targets.TARGETS} <= {*MAIN_ROWS}


def test_only_our_own_rows_fail_the_check():
    rows = {
        "floor": measured(0.5, loss=10.0),
        "shardwise-forward": measured(1.2),
        "shardwise-compact": measured(0.5, loss=10.0),
        "shardwise-apollo": measured(0.5, loss=float("nan")),
        "shardwise-zenflow": speed.OUT_OF_TIME,
        "shardwise-device": speed.OUT_OF_TIME,
        "shardwise-grads": failed("crashed"),
        "fsdp2-offload": failed("crashed"),
    }
    outcome = speed.judge(Table("", "", [], rows, {"pcie": {"status": "ok"}}), "3b")
    assert [failure.partition(":")[0] for failure in outcome.failures] == [
        f"shardwise-{name}" for name in ("compact", "apollo", "zenflow", "grads")
    ]


def test_no_row_starts_without_time_to_finish(tmp_path):
    with (tmp_path / "log").open("w") as log:
        *_, last = speed.run(Allowance(time.monotonic(), log), ["torch"], Options("3b"))
    assert last.details["rows"] == dict.fromkeys(["floor", "torch"], speed.OUT_OF_TIME)
    assert "floor: the check's time ran out" in last.failures


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_is_refused_at_once(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["--out", str(tmp_path)], time.monotonic())
    assert "finds no CUDA device" in capsys.readouterr().err
