"""Whenever a save stops, the folder holds the previous checkpoint or the new one, whole."""

import itertools
import os
import random
import resource
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from support.ranks import Ranks


def marked(mark, width=40):
    """Every weight and moment holds the mark, so a mixture of two saves cannot hide."""
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(2)))
    model = sw.shard(model, 3) if dist.is_initialized() else model
    optimizer = sw.AdamW(model.parameters())
    optimizer.bind()
    with torch.no_grad():
        for tensor in tensors_of(model, optimizer):
            tensor.fill_(mark)
    return model, optimizer


def tensors_of(model, optimizer):
    states = optimizer.state_dict()["state"].values()
    return [
        *model.parameters(),
        *(state[key] for state in states for key in ("exp_avg", "exp_avg_sq")),
    ]


def save_marked(path, mark, width=40):
    sw.save(path, *marked(mark, width), extra={"mark": mark})


def mark_in(path, width=40):
    pair = marked(-1, width)
    mark = sw.load(path, *pair)["mark"]
    assert all((tensor == mark).all() for tensor in tensors_of(*pair))
    return mark


def save_until_killed(path, mark, operations):
    """A real SIGKILL, just before this process's n-th change to the file system."""
    count = itertools.count()

    def audit(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.mkdir") or (
            event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        if changes and str(path) in str(arguments[0]) and next(count) == operations:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    save_marked(path, mark)


def is_killed(path, mark, operations):
    with Ranks(1, backend=None) as process:
        try:
            process(save_until_killed, path, mark, operations)
        except EOFError:
            return True
    return False


def test_a_kill_at_every_point_of_a_first_save(tmp_path):
    outcomes = []
    for point in itertools.count():
        path = tmp_path / str(point)
        if not is_killed(path, 1, point):
            break
        try:
            outcomes.append(mark_in(path))
        except sw.CheckpointError as error:
            outcomes.append(0 if "is not a checkpoint" in str(error) else error)
        save_marked(path, 2)
        assert mark_in(path) == 2
        assert len(list(path.iterdir())) == 3
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


def test_a_kill_at_every_point_of_a_save_over_another(tmp_path):
    """Each save also starts from the debris of the one before."""
    (tmp_path / "notes.txt").write_text("mine")
    save_marked(tmp_path, 0)
    previous, committed = 0, set()
    for mark, point in enumerate([*range(10), *range(10, -1, -1)], start=1):
        killed = is_killed(tmp_path, mark, point)
        found = mark_in(tmp_path)
        assert found in ((previous, mark) if killed else (mark,))
        committed.add((killed, found == mark))
        previous = found
    assert committed == {(True, False), (True, True), (False, True)}
    assert (tmp_path / "notes.txt").read_text() == "mine"


def save_for_ever(path, first_mark):
    for mark in itertools.count(first_mark):
        save_marked(path, mark, 700)


def test_ranks_killed_at_random_moments(tmp_path):
    chance = random.Random(0)
    save_marked(tmp_path, 0, 700)
    for attempt in range(1, 7):
        with Ranks(2) as pair:
            pair(marked_and_dropped)
            pair.start(save_for_ever, tmp_path, 100 * attempt)
            time.sleep(chance.uniform(0.05, 0.5))
            pair.processes[attempt % 2].kill()
            with pytest.raises(AssertionError, match=r"(?s)in save_for_ever.*Error"):
                pair.results([1 - attempt % 2])  # the other one fails, and does not hang
        assert mark_in(tmp_path, 700) >= 0


def marked_and_dropped():
    marked(0)


def save_with_little_room(path, full_rank):
    pair = marked(2, 200)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == full_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(sw.CheckpointError, match=rf"__{full_rank}_\d.distcp: File too large"):
            sw.save(path, *pair)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("full_rank", [0, 1])
def test_a_write_that_fails_on_one_rank_fails_all_and_gives_the_space_back(
    ranks, tmp_path, full_rank
):
    ranks(2, save_marked, tmp_path / "old", 1, 200)
    before = sorted(tmp_path.rglob("*"))
    for name in ("old", "new"):
        ranks(2, save_with_little_room, tmp_path / name, full_rank)
    assert sorted(tmp_path.rglob("*")) == before
    assert mark_in(tmp_path / "old", 200) == 1


@pytest.mark.parametrize("name", [".metadata.next", "manifest.json.next"])
def test_a_disk_that_fills_up_at_the_very_end(tmp_path, name):
    save_marked(tmp_path, 1)
    (tmp_path / name).symlink_to("/dev/full")
    with pytest.raises(sw.CheckpointError, match="No space left on device"):
        save_marked(tmp_path, 2)
    assert mark_in(tmp_path) == 1
    assert len(list(tmp_path.iterdir())) == 3


def test_what_is_not_ours_is_not_replaced(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(sw.CheckpointError, match=r"manifest\.json"):
            save_marked(path, 1)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["{}"]


def save_apart(path):
    with pytest.raises(sw.CheckpointError, match="different folders"):
        save_marked(path / str(dist.get_rank()), 1)


def test_ranks_must_save_to_one_folder(ranks, tmp_path):
    ranks(2, save_apart, tmp_path)
