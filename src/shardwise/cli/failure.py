"""End a run that did not succeed: one line, however many ranks there are."""

import os
import signal
import sys
from contextlib import suppress
from datetime import timedelta

_STORE_TIMEOUT = timedelta(seconds=10)


def fail(status: int, line: str | None) -> int:
    """Print `line` and return `status`. One rank of several exits instead of returning."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        _print(line)
        return status
    # torchrun ends every rank once one has left, perhaps before this one has spoken.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    try:
        if line and _is_first_to_fail():
            _print(line)
        sys.stdout.flush()
    finally:
        # An orderly exit would wait for ranks that are themselves waiting for this one.
        os._exit(status)


def _print(line: str | None) -> None:
    if line:
        print(line, file=sys.stderr, flush=True)


def _is_first_to_fail() -> bool:
    """Later ranks only repeat the first, or report that it has gone. torchrun's store counts."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        key = f"shardwise/failures/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        with suppress(RuntimeError):  # With torchrun gone, too many lines beat none.
            return TCPStore(address, port, timeout=_STORE_TIMEOUT).add(key, 1) == 1
    return True
