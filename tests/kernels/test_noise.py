"""The noise is Gaussian, and independent between streams and neighbours."""

import pytest
import torch

from shardwise.kernels import GaussianBatch, cpu
from shardwise.kernels.noise import key_of, stream_words

SIZE = 1_000_000
ERROR = 4 / SIZE**0.5  # four standard errors of a mean


def draw(*parts, origin=0, size=SIZE):
    out = torch.empty(size)
    cpu.gaussian(GaussianBatch([out], [stream_words(key_of(*parts), origin)], [1.0]))
    return out.double()


def test_its_moments_and_distribution_are_gaussian():
    z = draw(0, "weight")
    for power, moment, spread in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96), (6, 15, 10170)):
        assert z.pow(power).mean() == pytest.approx(moment, abs=ERROR * spread**0.5)
    uniform = torch.special.ndtr(z).sort().values
    assert (uniform - torch.linspace(0, 1, SIZE)).abs().max() < ERROR / 2


def test_streams_and_neighbours_are_independent():
    z = draw(0, "layers.1")
    others = [draw(1, "layers.1"), draw(0, "layers.2"), *(z.roll(n) for n in (1, 2, 3, 64, 4096))]
    for other in others:
        assert abs((z * other).mean()) < ERROR
        assert abs(((z**2 - 1) * (other**2 - 1)).mean()) < 2 * ERROR


def test_a_run_of_it_is_the_same_wherever_it_starts():
    assert torch.equal(draw(5, origin=777, size=100), draw(5, size=877)[777:])
