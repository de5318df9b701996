"""Several real ranks, and real signals, against one plain process. A launch is slow."""

import os
import re
import signal

import pytest
import torch

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the ranks run on the CPU, and so must their reference"
)


def ramp(steps):
    """A schedule whose first rates do not depend on its length, so that a run can be endless."""
    return {"steps": steps, "warmup_steps": steps, "lr": steps / 2**12}


ENDLESS = ramp(2**20)


def assert_same_run(outcome, reference, tolerance):
    for key in ("train_losses", "held_out_loss_before", "held_out_loss_after"):
        assert outcome.summary[key] == pytest.approx(reference.summary[key], rel=tolerance, abs=0)
    torch.testing.assert_close(outcome.weights, reference.weights, atol=tolerance, rtol=0)


def stopped_after(outcome, cause):
    (step,) = re.findall(rf"by {cause} after step (\d+) .* --resume", outcome.stdout)
    assert outcome.status != 0
    assert error_lines(outcome) == []
    return int(step)


def error_lines(outcome):
    assert "shardwise/finetune/" not in outcome.stderr, "only torchrun may print a traceback"
    return [line for line in outcome.stderr.splitlines() if line.startswith("error: ")]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_stopped_twice_goes_on_under_other_ranks_and_stages(
    torchrun, finetune, dropout_model, tmp_path
):
    # Five rows leave one of 3 ranks, and one of 2, a pass short.
    flags = {"model": dropout_model, "batch_size": 5, "forward_batch_size": 1}
    out = tmp_path / "run"

    launch = torchrun(
        3, "--stage=3", "--tier=cpu", "--overlap=forward", out=out, **flags, **ENDLESS
    )
    launch.read_until("tokens/s")
    launch.process.send_signal(signal.SIGTERM)
    first = launch.finish()
    assert first.checkpoints == [stopped_after(first, "SIGTERM")]

    switches = ["--resume", "--stage=1", "--offload-grads", "--save-every=1", "--keep=2"]
    launch = torchrun(2, *switches, out=out, **flags, **ENDLESS)
    launch.read_until(f"step-{first.checkpoints[0] + 2}")
    os.kill(launch.rank_pids()[-1], signal.SIGINT)
    second = launch.finish()
    step = stopped_after(second, "SIGINT")
    assert second.checkpoints == [step - 1, step]
    assert re.search(r"exitcode\s*: 130", second.stderr)

    last = finetune("--resume", out=out, **flags, **ramp(step + 2))
    assert_same_run(last, finetune(**flags, **ramp(step + 2)), tolerance=1e-4)


def test_more_ranks_than_rows_train_alike(torchrun, finetune, dropout_model):
    flags = {"model": dropout_model, "batch_size": 1, "micro_batch_size": 1, "held_out": 0.1}
    whole = torchrun(2, params="cpu", **flags).finish()
    assert_same_run(whole, finetune(**flags), tolerance=1e-4)
    topics = [line.split()[0] for line in whole.stdout.splitlines()]
    assert (topics.count("using"), topics.count("step")) == (1, 4)
    cores = len(os.sched_getaffinity(0))
    assert f"2 ranks, each with CPU, {max(cores // 2, 1)} threads" in whole.stdout


def test_bad_input_is_one_line(torchrun):
    outcome = torchrun(2, steps=0).finish()
    assert outcome.status != 0
    (line,) = error_lines(outcome)
    assert "--steps must be at least 1" in line


def test_a_dead_rank_ends_the_others(torchrun):
    launch = torchrun(2, **ENDLESS)
    launch.read_until("tokens/s")
    os.kill(launch.rank_pids()[-1], signal.SIGKILL)
    outcome = launch.finish()
    assert re.search("stage [01],", outcome.stdout)
    assert len(error_lines(outcome)) == 1
    assert "forcefully" not in outcome.stderr, "torchrun should not have to kill a rank"
