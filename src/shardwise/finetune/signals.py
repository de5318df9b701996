"""Turn SIGTERM and Ctrl-C into a request, which the run answers when it is safe to stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from shardwise.finetune.progress import Reporter

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A launcher may pass on a Ctrl-C that this process has had already.
_ECHO_SECONDS = 1.0


class Stopped(Exception):
    """The run was asked to stop, and did."""

    def __init__(self, cause: signal.Signals) -> None:
        super().__init__(cause.name)
        self.cause = cause
        self.exit_status = 128 + cause


@dataclass
class StopRequest:
    cause: signal.Signals | None = None


@contextmanager
def deferring_signals(reporter: Reporter) -> Iterator[StopRequest]:
    """Record the first signal. A second Ctrl-C ends the process.

    A thread listens, because Python runs no handler during a backward pass or a collective.
    """
    request = StopRequest()
    source, sink = os.pipe()
    os.set_blocking(sink, False)
    listener = threading.Thread(target=_listen, args=(source, request, reporter), daemon=True)
    listener.start()
    with ExitStack() as undo:
        undo.callback(os.close, source)
        undo.callback(listener.join)
        undo.callback(os.close, sink)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sink))
        for number in _STOP_SIGNALS:
            undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield request


def _listen(source: int, request: StopRequest, reporter: Reporter) -> None:
    # torchrun passes on the first Ctrl-C as it is, and the second as SIGTERM.
    repeats = _STOP_SIGNALS if "TORCHELASTIC_RUN_ID" in os.environ else (signal.SIGINT,)
    first_ctrl_c = None
    while received := os.read(source, 1):
        number, now = received[0], time.monotonic()
        if first_ctrl_c is None:
            first_ctrl_c = now if number == signal.SIGINT else None
        elif number in repeats and now - first_ctrl_c > _ECHO_SECONDS:
            try:
                reporter.close()
            finally:
                os._exit(128 + signal.SIGINT)
        if number in _STOP_SIGNALS and request.cause is None:
            request.cause = signal.Signals(number)
            advice = "; Ctrl-C again leaves at once" if number == signal.SIGINT else ""
            reporter.note("stopping", f"once this step is done and saved{advice}")
