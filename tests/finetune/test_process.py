"""What only a real process shows: imports, terminals and signals."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from support.processes import finish, start_python


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_help_imports_nothing_heavy():
    result = python(
        "import sys; from shardwise.cli import main; assert main(['finetune', '--help']) == 0;"
        "assert not {'torch', 'transformers', 'numba'} & set(sys.modules)"
    )
    assert result.returncode == 0, result.stderr


def test_a_missing_extra_gives_the_install_command():
    result = python(
        "import sys; sys.modules['transformers'] = None; from shardwise.cli import main;"
        "sys.exit(main(['finetune', '--model=m', '--data=d', '--out=o']))"
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "pip install '.[finetune]'" in line


def test_ctrl_c_under_the_progress_bar_saves_the_run(model_dir, data_file, tmp_path):
    screen, terminal = pty.openpty()
    flags = ["--steps", "1000000", "--tier", "cpu", "--overlap", "forward", "--seq-len", "16"]
    paths = ["--model", model_dir, "--data", data_file, "--out", tmp_path / "out"]
    process = subprocess.Popen(
        [sys.executable, "-m", "shardwise", "finetune", *paths, *flags],
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100"},
        # A test run in the background would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    shown = b""
    try:
        while b"tokens/s" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):  # How Linux says that the terminal has closed.
            while chunk := os.read(screen, 4096):
                shown += chunk
        assert process.wait() == 130
    finally:
        process.kill()
        os.close(screen)
    assert b"interrupted" in shown
    assert b"Traceback" not in shown
    assert b"\x1b[?25h" in shown, "the cursor should be shown again"
    assert b"--resume" in shown
    assert len(list(tmp_path.glob("out/checkpoints/step-*/manifest.json"))) == 1


@pytest.mark.parametrize(
    ("launcher", "second"), [({}, "SIGINT"), ({"TORCHELASTIC_RUN_ID": "run"}, "SIGTERM")]
)
def test_a_second_ctrl_c_leaves_at_once_but_an_echo_does_not(launcher, second):
    process = start_python(
        """
        import signal, sys, time
        from shardwise.finetune.signals import deferring_signals

        class Printer:
            def note(self, topic, text): print(topic, flush=True)
            def close(self): print("closed", flush=True)

        with deferring_signals(Printer()) as request:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            while not request.cause:
                time.sleep(0.01)
            time.sleep(1.5)
            print("alive", flush=True)
            signal.raise_signal(signal.Signals[sys.argv[1]])
            time.sleep(1000)
        """,
        second,
        **launcher,
    )
    assert finish(process) == (130, "stopping\nalive\nclosed\n", "")
