"""`shardwise checkpoint`, as a user runs it."""

import json
import os
import pty
import subprocess
import sys

import pytest
import torch

from shardwise.cli import main
from support.processes import finish, start_python


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = main(["checkpoint", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def source(torch_file, converted, toy_groups):
    return converted(torch_file[0], "deepspeed", world_size=8, groups=toy_groups)


def test_from_eight_ranks_to_six_without_torch(source, tmp_path):
    code = """
        import sys
        from shardwise.cli import main
        first, second = sys.argv[1:]
        main(["checkpoint", "convert", first, second, *"--to deepspeed --world-size 6".split()])
        main(["checkpoint", "inspect", second])
        status = main(["checkpoint", "diff", first, second])
        sys.exit(status or "torch" in sys.modules)
    """
    status, shown, _ = finish(start_python(code, source, tmp_path / "six"))
    assert status == 0
    for line in ("stage       2", "world size  6", "step        3", "all finite", "equal"):
        assert f"{line}\n" in shown
    assert "group 2     1 tensors, 1 parameters" in shown


def test_inspect_lists_missing_files(command, source):
    for rank in (3, 5):
        (source / f"global_step3/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt").unlink()
    status, shown, errors = command("inspect", source, "--json")
    report = json.loads(shown)
    assert (status, report["format"], report["world_size"]) == (1, "deepspeed", 8)
    assert len(report["missing_files"]) == 2
    assert errors.startswith(f"error: {report['missing_files'][0]} is missing")


def test_inspect_and_diff_name_what_is_wrong(command, source, converted, tmp_path):
    saved = torch.load(converted(source, "torch"))
    saved["optimizer"]["state"]["embed.weight"]["exp_avg"][3, :2] = torch.inf
    saved["optimizer"]["param_groups"][1]["lr"] = 1.0
    saved["model"]["calls"] += 1
    saved["extra"]["epoch"] = 2
    torch.save(saved, other := tmp_path / "other.pt")
    status, shown, _ = command("inspect", other, "--json")
    assert (status, json.loads(shown)["non_finite"]) == (
        1,
        {"optimizer.state.embed.weight.exp_avg": 2},
    )
    assert command("inspect", other, "--no-scan")[0] == 0
    status, shown, _ = command("diff", source, other)
    assert status == 1
    assert [line.partition(":")[0] for line in shown.splitlines()] == [
        "model.calls",
        "optimizer.state.embed.weight.exp_avg",
        "optimizer.param_groups.1.lr",
        "extra.epoch",
        "4 differences in all",
    ]
    assert "2 of 407 values differ" in shown
    weights = converted(source, "hf")
    assert command("diff", source, weights)[0] == 1
    assert command("diff", source, weights, "--only", "model")[:2] == (0, "equal\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--to deepspeed --world-size 0", "--world-size must be from 1"),
        ("--to deepspeed --stage 4", "--stage must be"),
        ("--to hf --dtype int8", "--dtype must be"),
        ("--to torch --dtype bfloat16", "--dtype is only for"),
        ("--to deepspeed --config nowhere.json", "nowhere.json: No such file"),
        ("--to onnx", "'onnx' is not one of"),
    ],
)
def test_bad_flags(command, source, tmp_path, flags, message):
    status, _, errors = command("convert", source, tmp_path / "out", *flags.split())
    assert status != 0
    assert message in errors
    assert not (tmp_path / "out").exists()


def test_a_terminal_gets_a_progress_bar(source, tmp_path):
    screen, terminal = pty.openpty()
    arguments = ["checkpoint", "convert", source, tmp_path / "out", "--to=dcp"]
    variables = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "-m", "shardwise", *arguments], stderr=terminal, env=variables
    ):
        os.close(terminal)
        shown = b""
        while b"writing" not in shown:
            shown += os.read(screen, 4096)  # raises if the command ends first
    os.close(screen)
