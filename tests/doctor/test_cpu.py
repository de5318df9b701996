import errno
import os
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

from shardwise import kernels
from shardwise.cli import main
from shardwise.doctor import checks, limits, machine, software
from shardwise.doctor.comparing import count_differences
from shardwise.kernels import cpu
from shardwise.storage.disk import File

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="is for a machine without a GPU")


def failures(findings):
    return {
        name: each["status"]
        for (_, name), each in findings.items()
        if each["status"] in ("wrong", "error")
    }


def all_but(*names):
    return lambda check: check.name not in names


def test_a_healthy_machine_passes_and_its_disk_is_left_as_it_was(doctor, tmp_path):
    status, findings = doctor("--offload-dir", tmp_path / "new")
    assert (status, failures(findings)) == (0, {})
    every_kernel = {f"kernel {name}" for name in vars(kernels.Backend) if name[0] != "_"}
    on_cpu = {name for device, name in findings if device == "cpu"}
    assert on_cpu == {"backend", "host state", "disk state", *every_kernel}
    assert torch.__version__.startswith(findings[None, "versions"]["details"]["torch"])
    assert findings[None, "disk"]["details"]["bytes"] >= 32 << 20
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", checks.KERNELS)
def test_one_wrong_bit_in_a_kernels_output_is_reported(doctor, monkeypatch, name):
    right = getattr(cpu, name)

    def wrong(batch):
        right(batch)
        if name.startswith("sum_"):
            batch.outs[0].copy_(batch.outs[0].float())
        else:
            first = batch[0].target if name == "perturb" else tree_leaves(batch)[0]
            first.view(-1).view(torch.uint8)[-first.itemsize] ^= 1

    monkeypatch.setattr(cpu, name, wrong)
    status, findings = doctor(skip=all_but(f"kernel {name}"))
    assert (status, failures(findings)) == (1, {f"kernel {name}": "wrong"})
    if not name.startswith("sum_"):
        assert set(findings["cpu", f"kernel {name}"]["details"]["wrong_values"].values()) == {1}


def test_zeros_differ_by_their_sign_and_nans_never():
    values = torch.tensor([0.0, torch.nan, 1.0])
    assert count_differences(values.copysign(torch.tensor([-1, -1, 1])), values) == 1


def test_a_disk_that_loses_writes_is_wrong_and_so_is_a_run_on_it(doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(File, "write", lambda *_: None)
    status, findings = doctor(
        "--offload-dir", tmp_path, skip=all_but("host state", "disk state", "disk")
    )
    assert (status, failures(findings)) == (1, {"disk state": "wrong", "disk": "wrong"})
    assert not list(tmp_path.iterdir())


def test_runs_that_agree_by_doing_nothing_are_wrong(doctor, monkeypatch):
    monkeypatch.setattr(cpu, "adamw", lambda batch: None)
    status, findings = doctor(skip=all_but("host state"))
    assert status == 1
    assert "does not learn" in findings["cpu", "host state"]["summary"]


def test_a_check_that_raises_fails_and_the_later_ones_run(doctor, monkeypatch):
    monkeypatch.setattr(cpu, "adamw", lambda batch: 1 / 0)
    status, findings = doctor(skip=all_but("kernel adamw", "kernel gaussian"))
    assert (status, failures(findings)) == (1, {"kernel adamw": "error"})
    assert "ZeroDivisionError" in findings["cpu", "kernel adamw"]["summary"]
    assert findings["cpu", "kernel gaussian"]["status"] == "ok"


def test_a_disk_without_direct_io_is_a_warning(doctor, monkeypatch, tmp_path):
    real_open = os.open

    def refusing(path, flags, *arguments, **keywords):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real_open(path, flags, *arguments, **keywords)

    monkeypatch.setattr(os, "open", refusing)
    status, findings = doctor("--offload-dir", tmp_path, skip=all_but("disk state", "disk"))
    disk = findings[None, "disk"]
    assert (status, disk["status"], disk["details"]["direct_io"]) == (0, "warning", False)
    assert "no direct I/O" in findings["cpu", "disk state"]["details"]["warnings"][0]


def test_a_folder_with_a_missing_parent_is_refused_before_any_check(tmp_path, capsys):
    assert main(["doctor", "--offload-dir", str(tmp_path / "unmounted/state")]) == 1
    output, errors = capsys.readouterr()
    assert not output
    assert "unmounted is not a folder that exists" in errors


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/memory.max": "4294967296",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/job",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "4294967296",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "150000",
            "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limits_are_found(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    finding = limits.limits(tmp_path)
    assert (finding.details["container_memory_bytes"], finding.details["cores"]) == (4 << 30, 1.5)
    assert finding.status == "warning"
    assert "OMP_NUM_THREADS=2" in finding.advice


def test_a_driver_whose_gpu_torch_cannot_use_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_DRIVER", driver := tmp_path / "version")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert machine.gpus().status == "ok"
    driver.write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 2024")
    finding = machine.gpus()
    assert (finding.status, finding.details["driver"]) == ("warning", "550.54.15")
    assert "build of torch for CUDA" in finding.advice


def test_interpreted_kernels_are_a_warning(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "Unset TRITON_INTERPRET" in software.environment().advice


def test_missing_extras_give_the_install_command(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    finding = software.versions()
    assert (finding.status, finding.details["transformers"]) == ("ok", None)
    assert "shardwise[finetune]" in finding.advice
