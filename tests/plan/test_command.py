"""`shardwise plan`, for machines described by their numbers."""

import json
import re
import shlex
import shutil
from types import SimpleNamespace

import pytest
from transformers import LlamaConfig

from shardwise.optim.registry import OPTIMIZERS
from shardwise.plan import machine

GB = 10**9
SEVEN_BILLION = 6_738_415_616


def places(row):
    return row["params"], row["precision"], row["tier"]


@pytest.mark.parametrize(
    ("model", "gpu", "host", "expected"),
    [
        ("3b", "80GiB", "64GB", ("device", "exact", "device")),
        ("3b", "24GB", "128GB", ("device", "exact", "cpu")),
        ("7b", "24GB", "128GB", ("cpu", "exact", "cpu")),
        ("7b", "24GB", "48GB", ("cpu", "compact", "cpu")),
        ("7b", "24GB", "24GB", ("device", "compact", "disk")),
        ("13b", "24GB", "128GB", ("cpu", "compact", "cpu")),
        ("13b", "24GB", "16GB", ("disk", "compact", "disk")),
    ],
)
def test_gives_up_speed_then_precision_then_memory_for_a_disk(plan, model, gpu, host, expected):
    report = plan(model, gpu, host)
    best = report["recommended"]
    assert places(best) == expected
    assert best["gpu_bytes"] < report["machine"]["gpu_bytes"]
    assert best["host_bytes"] < report["machine"]["host_bytes"]
    assert ("--offload-dir" in best["command"]) == ("disk" in expected)


def test_offloaded_parameters_take_seven_bytes_each_on_the_host(plan):
    (row,) = plan("13b", "24GB", "128GB", "--params cpu --precision compact --tier cpu")["plans"][
        :1
    ]
    assert row["host_bytes"] == pytest.approx(92 * GB, rel=0.03)


def test_agrees_with_the_peak_of_a_reference_job_on_an_h200(plan):
    flags = "--batch-size 4 --seq-len 2048 --activation-checkpointing --tier cpu --precision exact"
    (row,) = plan("3b", "140GB", "128GB", f"{flags} --params device --optimizer adamw")["plans"]
    assert row["gpu_bytes"] == pytest.approx(13.9 * GB, rel=0.05)


def test_two_gpus_share_the_model_under_torchrun(plan):
    best = plan("7b", "24GB", "128GB", "--gpus 2")["recommended"]
    assert (best["stage"], best["precision"]) == (3, "exact")
    assert best["command"].startswith("torchrun --nproc-per-node 2 -m shardwise finetune ")
    # Two copies of the state would not be below this.
    assert 6 * SEVEN_BILLION < best["host_bytes"] < 13 * SEVEN_BILLION
    assert plan("3b", "80GiB", "128GB", "--gpus 2")["recommended"]["stage"] in (0, 1)


@pytest.mark.parametrize(("arguments", "interval"), [("", 4), ("update_interval=8", 8)])
def test_zenflow_writes_a_share_and_keeps_three_bytes_on_the_gpu(plan, arguments, interval):
    flags = "--tier disk --precision exact --params device --micro-batch-size 1 --no-offload-grads"
    flags += " --activation-checkpointing --optimizer"
    (adamw,) = plan("7b", "80GB", "48GB", f"{flags} adamw")["plans"]
    (zenflow,) = plan("7b", "80GB", "48GB", f"{flags} zenflow --optimizer-args={arguments}")[
        "plans"
    ]
    assert adamw["disk_write_bytes_per_step"] == 10 * SEVEN_BILLION
    writes = pytest.approx(10 * SEVEN_BILLION * (0.99 / interval + 0.01), rel=1e-3)
    assert zenflow["disk_write_bytes_per_step"] == writes
    assert zenflow["gpu_bytes"] - adamw["gpu_bytes"] == pytest.approx(3 * SEVEN_BILLION, rel=1e-2)
    assert adamw["step_seconds"] > 3 * zenflow["step_seconds"]
    assert arguments in zenflow["command"]


def test_apollo_mini_without_clipping_holds_no_gradients(plan):
    flags = "--optimizer apollo-mini --optimizer-args rounding=stochastic --batch-size 4"
    flags += " --seq-len 2048 --params device --tier device --precision exact --no-offload-grads"
    layerwise, clipped = (
        plan("7b", "24GB", "16GB", f"{flags} --max-grad-norm {n}") for n in (0, 1)
    )
    assert layerwise["recommended"]["overlap"] == "backward"
    assert (
        layerwise["recommended"]["gpu_bytes"] < 22 * GB < 28 * GB < clipped["plans"][0]["gpu_bytes"]
    )


def test_zeroflow_needs_little_beside_the_weights_and_sam_takes_twice_the_time(plan):
    def row(optimizer):
        flags = f"--params device --tier device --precision exact --optimizer {optimizer}"
        return plan("3b", "140GB", "64GB", f"{flags} --no-activation-checkpointing")["plans"][0]

    adamw, sam = row("adamw"), row("sam")
    zeroflow = row("zeroflow --optimizer-args rounding=stochastic")
    assert 6 * GB < zeroflow["gpu_bytes"] < 7.5 * GB
    assert zeroflow["step_seconds"] == pytest.approx(adamw["step_seconds"] * 2 / 3, rel=0.1)
    assert sam["gpu_bytes"] - adamw["gpu_bytes"] == pytest.approx(6.04 * GB, rel=0.01)
    assert sam["step_seconds"] == pytest.approx(2 * adamw["step_seconds"], rel=0.1)


def test_a_step_waits_for_a_wrappers_copies(plan):
    def row(optimizer, tier):
        flags = f"--params device --tier {tier} --precision exact --optimizer {optimizer}"
        flags += " --link-speed 10GB --disk-speed 1GB --no-offload-grads --no-offload-activations"
        return plan("3b", "140GB", "256GB", flags)["plans"][0]

    weights, adamw, gam = 6.04 * GB, row("adamw", "cpu"), row("gam", "cpu")
    for key, copies in ("upload_bytes_per_step", 10), ("download_bytes_per_step", 4):
        assert gam[key] - adamw[key] == pytest.approx(copies * weights, rel=0.01)
    assert gam["transfer_wait_seconds"] == pytest.approx(14 * weights / (10 * GB), rel=0.01)
    assert row("gam", "disk")["transfer_wait_seconds"] == pytest.approx(14 * weights / GB, rel=0.01)


@pytest.mark.parametrize(
    ("gpus", "stage", "reserve_mib"), [(1, 3, 1024), (2, 3, 1724), (2, 1, 2424)]
)
def test_a_row_fits_only_beside_cuda_and_nccl_with_a_tenth_to_spare(plan, gpus, stage, reserve_mib):
    flags = f"--gpus {gpus} --stage {stage} --params device --tier cpu --precision exact"
    flags += " --micro-batch-size 1 --activation-checkpointing --no-offload-grads"
    flags += " --forward-batch-size 1 --no-offload-activations"
    (roomy,) = plan("3b", "80GB", "128GB", flags)["plans"]
    least = round(roomy["gpu_bytes"] / 0.9 / 2**20) + reserve_mib
    for spare, short_of in ((2, []), (-2, ["GPU"])):
        (row,) = plan("3b", f"{least + spare}MiB", "128GB", flags)["plans"]
        assert (row["gpu_bytes"], row["short_of"]) == (roomy["gpu_bytes"], short_of)


def test_given_choices_and_rates_win(plan):
    flags = "--device-budget 1GiB --host-budget 2GiB --micro-batch-size 3 --overlap none"
    report = plan("3b", "80GiB", "128GB", f"{flags} --offload-grads --disk-speed 1GB")
    for row in report["plans"]:
        assert (row["params"], row["tier"], row["offload_grads"]) == ("device", "disk", True)
        assert (row["device_budget"], row["host_budget"]) == (2**30, 2**31)
        assert (row["micro_batch_size"], row["overlap"]) == (3, "none")
        assert row["step_seconds"] > 2 * row["disk_write_bytes_per_step"] / GB


def test_the_table_is_80_columns_and_warns_of_wear(command, plan):
    status, output, _ = command("13b", "--gpu-memory 24GB --host-memory 16GB --gpus 2")
    assert status == 0
    assert max(len(line) for line in output.splitlines() if "--model" not in line) <= 80
    assert all(f" {name} " in output for name in OPTIMIZERS)
    assert "GiB to disk every step" in " ".join(output.split())
    shown = shlex.split(output.split("\n\n")[1].replace("\\\n", ""))
    assert shown == shlex.split(plan("13b", "24GB", "16GB", "--gpus 2")["recommended"]["command"])


def test_says_so_when_nothing_fits(command):
    _, output, _ = command("7b", "--gpu-memory 1GB --host-memory 48GB --optimizer adamw")
    assert "no fit" in output
    assert "finetune" not in output


def rows(output):
    return re.findall(r"^[* ] \S+ +(?:device|cpu|disk)\+? .*", output, re.MULTILINE)


def test_leads_with_the_answer_and_a_few_rows(command):
    _, output, _ = command("7b", "--gpu-memory 24GB --host-memory 48GB")
    assert output.startswith("it fits   with --params cpu --precision compact --tier cpu")
    best, missed, *others = rows(output)
    assert re.match(r"\* adamw .* yes +(GPU|host) \+", best)
    assert re.match(r"  adamw +\S+ +exact .* no +host -", missed)
    assert len(others) <= len(OPTIMIZERS) + 1
    _, output, _ = command("7b", "--gpu-memory 24GB --host-memory 48GB --optimizer adamw --all")
    assert len(rows(output)) == 14


def test_says_by_how_much_a_row_misses(command, plan):
    flags = "--params device --tier cpu --precision exact --optimizer adamw"
    (row,) = plan("7b", "12GiB", "128GB", flags)["plans"]
    usable = int(0.9 * 11 * 2**30)
    assert row["usable_bytes"] == {"gpu": usable, "host": int(0.95 * 128 * GB)}
    assert row["margin_bytes"]["gpu"] == usable - row["gpu_bytes"] < 0
    missing = f"{(row['gpu_bytes'] - usable) / 2**30:.1f}"
    output = " ".join(command("7b", f"--gpu-memory 12GiB --host-memory 128GB {flags}")[1].split())
    assert f"usable 9.9 GiB (short by {missing} GiB)" in output
    assert "90% of what a GPU has after 1.0 GiB for CUDA" in output
    assert f"no GPU -{missing}" in output


@pytest.mark.filterwarnings("error")
def test_names_the_optimizers_left_out_and_turns_warnings_into_notes(command, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    LlamaConfig(**sizes).save_pretrained(tmp_path)
    flags = "--gpu-memory 8GB --overlap backward --max-grad-norm 0"
    status, output, errors = command(tmp_path, flags)
    assert (status, errors) == (0, "")
    assert re.findall(r"^left out +(\S+): .*cannot take", output, re.M) == ["zeroflow", "sam"]
    assert output.count("galore: GaLore projects no matrix") == 1
    assert list(json.loads(command(tmp_path, f"{flags} --json")[1])["left_out"]) == [
        "zeroflow",
        "sam",
    ]


def test_a_disk_in_memory_counts_as_host_memory(plan, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "free_bytes", lambda _: 2**40)
    flags = f"--offload-dir {tmp_path} --tier disk --params device --precision exact"
    found = []
    for is_in_memory in (False, True):
        monkeypatch.setattr(machine, "is_in_memory", lambda _, answer=is_in_memory: answer)
        found += plan("3b", "80GB", "24GB", flags)["plans"]
    drive, tmpfs = found
    assert (drive["short_of"], tmpfs["short_of"]) == ([], ["host"])
    assert tmpfs["host_bytes"] == drive["host_bytes"] + drive["disk_bytes"]
    assert tmpfs["disk_write_bytes_per_step"] == 0


def test_a_mount_that_reports_no_free_space_is_taken_to_have_room(plan, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=0, used=0, free=0))
    report = plan("3b", "80GB", "64GB", f"--offload-dir {tmp_path} --tier disk")
    assert report["recommended"]["disk_bytes"] > 0


def test_measures_what_it_is_not_told(command, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "available_host_bytes", lambda: 2**40)
    _, output, _ = command("3b", f"--optimizer adamw --gpus 0 --offload-dir {tmp_path / 'new'}")
    assert "1.0 TiB of host memory" in " ".join(output.split())
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu-memory plenty", "--gpu-memory: 'plenty' is not a size"),
        ("--gpu-memory 24", "only 24 bytes"),
        ("--gpus -1", "--gpus must be at least 0"),
        ("--gpus 0 --gpu-memory 24GB", "does not go with --gpus 0"),
        ("--tflops nan", "--tflops must be"),
        ("--seq-len 4096", "limit of 2048"),
        ("--optimizer lamb", "one of adamw"),
        ("--optimizer-args eps=1", "needs --optimizer"),
        ("--optimizer adamw --optimizer-args rank", "name=value pairs"),
        ("--optimizer adamw --optimizer-args lr=1", "pass --lr"),
        ("--optimizer adamw --optimizer-args betas=(0.5,0.9),rank=1", "no option 'rank'"),
        ("--optimizer zenflow --optimizer-args topk_ratio=2", "topk_ratio must be"),
        ("--optimizer zeroflow --offload-grads", "has no gradients"),
        ("--optimizer sam --overlap backward", "cannot take --overlap backward"),
        ("--params cpu --stage 1", "--stage 1 does not go with --params cpu"),
        ("--offload-activations --no-activation-checkpointing", "does not go with --no-act"),
        ("--optimizer zeroflow --offload-activations", "keeps no activations"),
        ("--micro-batch-size 4 --forward-batch-size 2", "exceeds --forward-batch-size 2"),
        ("--forward-batch-size 9", "exceeds --batch-size 8"),
        ("--tier cpu --host-budget 1GiB", "needs --tier disk"),
        ("--offload-dir absent/absent", "absent is not a folder"),
    ],
)
def test_bad_input_is_one_line(command, flags, cause):
    status, output, errors = command("7b", flags)
    (line,) = errors.splitlines()
    assert (status, output) == (1, "")
    assert cause in line


def test_a_gpu_without_bfloat16_gets_float16(plan, command):
    def row(report):
        (resident,) = (r for r in report["plans"] if places(r) == ("device", "exact", "device"))
        return resident

    # With room for everything, so that the rows differ only by their dtype.
    flags = "--batch-size 1 --params device --tier device --precision exact --max-grad-norm 0"
    half = plan("7b", "200GB", "64GB", f"{flags} --no-gpu-bfloat16")
    full = plan("7b", "200GB", "64GB", f"{flags} --no-gpu-bfloat16 --dtype float32")
    brain = plan("7b", "200GB", "64GB", f"{flags} --overlap none")
    assert "--dtype float16" in row(half)["command"]
    assert row(half)["overlap"] != "backward"
    assert "may overflow" in half["notes"][0]
    assert row(half)["compute_seconds"] < row(full)["compute_seconds"] / 4
    # A whole master has 2 bytes more than bf16's remainder.
    more = row(half)["gpu_bytes"] - row(brain)["gpu_bytes"]
    assert more == pytest.approx(2 * SEVEN_BILLION, rel=0.05)
    assert "add its --gpu-memory" in command("7b", "--no-gpu-bfloat16")[2]
