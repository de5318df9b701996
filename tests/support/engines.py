import random
import time

from shardwise.schedule.lanes import Engine, ThreadLane

# Cuts the awkward model's larger weights into several pieces, and makes the ring wrap.
SMALL_CHUNK_BYTES = 40_000


class DelayedLane(ThreadLane):
    def __init__(self, name, longest):
        super().__init__(name)
        self.random = random.Random(name)
        self.longest = longest

    def run(self, work, after=()):
        delay = self.longest * self.random.random() ** 3

        def delayed():
            time.sleep(delay)
            work()

        return super().run(delayed, after)


class DelayedAccelerator(Engine):
    """Takes the GPU's route through the scheduler. A missing wait then shows as a wrong number."""

    is_accelerator = True
    longest_delay = 0.002

    def open_lane(self, name):
        return DelayedLane(name, self.longest_delay)
