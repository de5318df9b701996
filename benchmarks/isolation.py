"""Runs a measurement in its own process, so that its memory, crash or hang is its own."""

import contextlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.options import Options
from benchmarks.outcome import failed, raised
from benchmarks.report import Result

REPOSITORY = Path(__file__).resolve().parent.parent


def run_isolated(options: Options, measure: Callable[..., Result], *arguments: Any) -> Result:
    """Call `measure(*arguments)` in a new process. Arguments and result travel as JSON."""
    target = f"{measure.__module__}:{measure.__name__}"
    output = sys.stderr if options.verbose else subprocess.DEVNULL
    with tempfile.TemporaryDirectory() as folder:
        result_file = Path(folder, "result.json")
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, target, json.dumps(arguments), result_file],
            cwd=REPOSITORY,
            env=child_environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            reason = describe_exit(process.wait(options.time_limit))
        except subprocess.TimeoutExpired:
            reason = f"no result in {options.time_limit} s"
        finally:
            # The whole group: a peer's compiler or workers would slow the next row.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return json.loads(result_file.read_text()) if result_file.exists() else failed(reason)


def child_environment(folder: str) -> dict[str, str]:
    """Its temporary files are in `folder`, and go with it however the process ends."""
    # DeepSpeed looks for ninja on PATH, where an unactivated virtual environment is not.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return {**os.environ, "PATH": search_path, "HF_HUB_OFFLINE": "1", "TMPDIR": folder}


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "killed, most likely for lack of host memory"
    if code < 0:
        return f"crashed: {signal.strsignal(-code)}"
    return f"exited with status {code} and no result"


def run_child(target: str, arguments: str, result_file: str) -> None:
    try:
        result = {"status": "ok", **pkgutil.resolve_name(target)(*json.loads(arguments))}
    except Exception as error:
        result = raised(error)
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    run_child(*sys.argv[1:])
