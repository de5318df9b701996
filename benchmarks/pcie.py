"""The rate of the link to the GPU, and the step time that it allows."""

import statistics
import time
from dataclasses import dataclass
from typing import Literal

import torch

from benchmarks.report import Result

BUFFER_BYTES = 1 << 30
COPIES = 4
REPEATS = 5


@dataclass(frozen=True)
class Traffic:
    """The bytes a parameter that a streamed step has to move, and the work that may hide them."""

    state_bytes: float
    hidden_behind: Literal["nothing", "forward", "both passes"]
    gradient_bytes: float = 0

    def limit_seconds(self, floor: Result, rates: Result) -> float:
        """The step time if the link never idled while it was allowed to work."""
        count, forward = floor["parameters"], floor["forward_seconds"]
        gradients = count * self.gradient_bytes
        backward = max(floor["step_seconds"] - forward, gradients / rates["down"])
        streaming = count * self.state_bytes / rates["two_way"] + gradients / rates["up"]
        hidden = {"nothing": 0, "forward": forward, "both passes": forward + backward}
        return forward + backward + max(0, streaming - hidden[self.hidden_behind])


def measure_rates() -> Result:
    """Bytes a second from pinned memory: up alone, down alone, and each way with both at once."""
    host = [torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    device = [torch.empty_like(buffer, device="cuda").random_() for buffer in host]
    host[0].copy_(device[0])
    up = (torch.cuda.Stream(), device[0], host[0])
    down = (torch.cuda.Stream(), host[1], device[1])
    return {"up": copy_rate(up), "down": copy_rate(down), "two_way": copy_rate(up, down)}


def copy_rate(*routes: tuple[torch.cuda.Stream, torch.Tensor, torch.Tensor]) -> float:
    seconds = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for stream, destination, source in routes * COPIES:
            with torch.cuda.stream(stream):
                destination.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return COPIES * BUFFER_BYTES / statistics.median(seconds)
