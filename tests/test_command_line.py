"""What every subcommand's flags have in common."""

from importlib.metadata import version

import pytest

from shardwise.cli import main


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("finetune --config a.yaml --config b.yaml", "--config is given twice"),
        ("plan --optimizer-args eps=1 --optimizer-args rank=2", "--optimizer-args is given twice"),
    ],
)
def test_a_flag_with_two_values_is_refused(capsys, words, cause):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_flag_may_repeat_its_value(capsys, tmp_path):
    assert main(["checkpoint", "inspect", str(tmp_path / "absent"), "--json", "--json"]) == 1
    assert "is not a checkpoint" in capsys.readouterr().err


def test_an_optimizer_argument_is_set_once(capsys):
    assert main(["plan", "--model=m", "--optimizer=adamw", "--optimizer-args=eps=1,eps=2"]) == 1
    assert "sets eps twice" in capsys.readouterr().err


def test_the_usage_line_shows_no_hidden_argument(capsys):
    assert main(["finetune", "--help"]) == 0
    assert capsys.readouterr().out.startswith("Usage: shardwise finetune [OPTIONS]\n")


def test_the_last_of_two_values_counts_with_a_note(tmp_path, capsys):
    main(["checkpoint", "convert", str(tmp_path / "none"), "b", "--to", "nonsense", "--to=dcp"])
    note, error = capsys.readouterr().err.splitlines()[:2]
    assert note == "note: --to is given twice, as nonsense and dcp; the last one counts"
    assert "nonsense" not in error


@pytest.mark.parametrize("command", ["finetune", "plan"])
def test_help_lists_every_flag_in_a_group(capsys, command):
    assert main([command, "--help"]) == 0
    grouped, others = capsys.readouterr().out.split("\nOther:\n")
    assert "\nOptimizer:\n  --optimizer " in grouped
    assert [line.split()[0] for line in others.splitlines()] == ["--help"]


def test_prints_the_installed_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"shardwise {version('shardwise')}\n"
