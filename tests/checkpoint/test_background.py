"""`save(wait=False)`: the files are written while training goes on."""

import os
import resource
import signal
import threading
import time
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise.checkpoint import plan, snapshot
from shardwise.checkpoint.records import DataFile
from shardwise.formats.arrays.dtypes import DTYPES
from support.processes import finish, start_python
from support.ranks import Ranks
from support.training import assert_identical, build, train

STATUS = Path("/proc/self/status")


@contextmanager
def slow_disk():
    """Inside the block, no save that starts there gets to write in the background."""
    gate, drain = threading.Event(), DataFile.drain

    def wait_and_drain(*arguments):
        assert gate.wait(100)
        drain(*arguments)

    with patch.object(DataFile, "drain", wait_and_drain):
        try:
            yield gate
        finally:
            gate.set()


@contextmanager
def files_of_at_most(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def check_holds_its_own_step(folder, dtype, device="cpu", *, host_budget=None, **keywords):
    model, optimizer = build(dtype, device, **keywords)
    train(model, optimizer, range(2))
    extra = {"seen": torch.tensor([2]), "losses": [0.5]}
    with slow_disk(), patch.object(plan, "RECORD_BYTES", 6000):
        pending = sw.save(folder, model, optimizer, extra, wait=False, host_budget=host_budget)
        expected = sw.full_state_dict(model, optimizer)
        extra["seen"] += 1
        extra["losses"].append(0.25)
        losses = train(model, optimizer, range(2, 4))
        assert not pending.done()
        assert not pending.cancel()
    assert pending.result() is None
    model, optimizer = build(dtype, device, seed=1, **keywords)
    assert sw.load(folder, model, optimizer) == {"seen": 2, "losses": [0.5]}
    assert_identical(sw.full_state_dict(model, optimizer), expected)
    assert train(model, optimizer, range(2, 4)) == losses


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("dtype", "tier", "precision", "keywords"),
    [
        (torch.bfloat16, "device", "exact", {}),
        (torch.bfloat16, "cpu", "compact", {"overlap": "forward", "host_budget": "100KiB"}),
        (torch.float32, "disk", "exact", {"overlap": "backward"}),
        (torch.bfloat16, "cpu", "exact", {"optimizer_class": sw.ZenFlow}),
    ],
)
def test_the_checkpoint_holds_the_step_at_which_it_was_asked_for(
    tmp_path, device, dtype, tier, precision, keywords
):
    path = tmp_path / "state" if tier == "disk" else None
    storage = sw.Storage(tier, path=path, precision=precision)
    check_holds_its_own_step(tmp_path / "run", dtype, device, storage=storage, **keywords)


def on_several_ranks(folder):
    for stage, params in enumerate(["device", "device", "cpu", "disk"]):
        budget = [None, 50_000][dist.get_rank()]
        keywords = {"stage": stage, "params": params, "overlap": "forward", "host_budget": budget}
        check_holds_its_own_step(folder / str(stage), torch.float32, **keywords)

    # One rank's thread is already exchanging while the ranks train, and the other's is not.
    model, optimizer = build(stage=3)
    with slow_disk() as gate:
        if dist.get_rank():
            gate.set()
        pending = sw.save(folder / "uneven", model, optimizer, wait=False)
        expected = sw.full_state_dict(model, optimizer)
        train(model, optimizer, range(2))
        assert not pending.done()
        dist.barrier()
    sw.load(folder / "uneven", model, optimizer)
    assert pending.done()
    assert_identical(sw.full_state_dict(model, optimizer), expected)

    with files_of_at_most(1000 if dist.get_rank() else resource.RLIM_INFINITY):
        pending = sw.save(folder / "uneven", model, optimizer, wait=False)
        if dist.get_rank():  # The other rank has not seen the error, so both raise it again.
            assert "File too large" in str(pending.exception())
    with pytest.raises(sw.CheckpointError, match=r"earlier save .*__1_1.distcp: File too large"):
        sw.save(folder / "never", model, optimizer)
    sw.load(folder / "uneven", model, optimizer)
    with pytest.raises(sw.CheckpointError, match="the same wait="):
        sw.save(folder / "never", model, wait=bool(dist.get_rank()))
    assert not (folder / "never").exists()


def test_several_ranks(ranks, tmp_path):
    ranks(2, on_several_ranks, tmp_path)


def test_the_files_are_those_of_a_blocking_save_whatever_the_budget(tmp_path):
    model, optimizer = build(torch.float16)
    train(model, optimizer, range(1))
    assert sw.save(tmp_path / "blocking", model, optimizer) is None
    for budget in (None, 0, 100_000):
        sw.save(tmp_path / str(budget), model, optimizer, wait=False, host_budget=budget).result()
        assert files_in(tmp_path / str(budget)) == files_in(tmp_path / "blocking")
    with pytest.raises(ValueError, match="not a size"):
        sw.save(tmp_path / "never", model, wait=False, host_budget="plenty")


def test_buffers_of_every_dtype_and_layout(tmp_path):
    def holding(fill):
        model, rows = nn.Module(), torch.arange(fill, fill + 96, dtype=torch.uint8).view(2, 48)
        for name in DTYPES.keys() - {"bool"}:
            model.register_buffer(f"of_{name}", rows.clone().view(getattr(torch, name)))
        views = rows > 40, rows.t(), rows[:1, 0], rows[0, 1], rows[:0], (rows * 1j).conj()
        for index, view in enumerate(views):
            model.register_buffer(f"view_{index}", view if fill else torch.zeros_like(view))
        return model

    for wait in (True, False):
        sw.save(tmp_path, saved := holding(1), wait=wait)
        sw.load(tmp_path, loaded := holding(0))
        for (name, own), other in zip(saved.named_buffers(), loaded.buffers(), strict=True):
            pair = (t.view(torch.uint8) if name.startswith("of_") else t for t in (own, other))
            assert torch.equal(*pair), name


@pytest.mark.parametrize("next_call", [sw.save, sw.load, sw.export])
def test_an_error_is_raised_once_at_the_next_call(tmp_path, next_call):
    model, path = nn.Linear(40, 40), tmp_path / "run"
    sw.save(path, model)
    before, ended = files_in(path), threading.Event()
    with files_of_at_most(1000):
        sw.save(path, model, wait=False).add_done_callback(lambda _: ended.set())
        assert ended.wait(100)
    with pytest.raises(sw.CheckpointError, match=r"earlier save to .*run, .*File too large"):
        next_call(path, model)
    assert files_in(path) == before
    next_call(path, model)


def test_an_error_that_the_future_has_raised_is_not_raised_again(tmp_path):
    model = nn.Linear(40, 40)
    with files_of_at_most(1000), pytest.raises(sw.CheckpointError, match="File too large"):
        sw.save(tmp_path / "run", model, wait=False).result()
    assert not list(tmp_path.iterdir())
    sw.save(tmp_path / "run", model)


def test_saves_to_one_folder_end_in_their_order(tmp_path):
    model = nn.Linear(40, 40)
    with slow_disk() as gate:
        first = sw.save(tmp_path, model, extra={"step": 1}, wait=False)
        threading.Timer(0.1, gate.set).start()
        sw.save(tmp_path, model, extra={"step": 2}, wait=False)
        assert first.done()
    assert sw.load(tmp_path, model) == {"step": 2}


def resident_mib():
    return int(STATUS.read_text().partition("RssAnon:")[2].split()[0]) / 1024


def memory_while_pending(folder):
    model = nn.ParameterList(torch.ones(1 << 19) for _ in range(48))  # 96 MiB
    sw.save(folder, model, wait=False, host_budget=1 << 20).result()
    start, taken = resident_mib(), []
    for budget, free in ((None, 1 << 40), ("40MiB", 1 << 40), (None, 40 << 20), ("1TB", 80 << 20)):
        with slow_disk(), patch.object(snapshot, "available_host_bytes", lambda free=free: free):
            pending = sw.save(folder, model, wait=False, host_budget=budget)
            taken.append(resident_mib() - start)
        pending.result()
        taken.append(resident_mib() - start)
    with files_of_at_most(1000):
        kept = sw.save(folder, model, wait=False).exception()
    return [*taken, resident_mib() - start], str(kept)


@pytest.mark.skipif(not STATUS.exists(), reason="needs Linux's counters")
def test_the_copy_stays_within_its_budget_and_is_freed(ranks, tmp_path):
    [(taken, error)] = ranks(1, memory_while_pending, tmp_path)
    assert taken == pytest.approx([96, 0, 40, 0, 20, 0, 60, 0, 0], abs=5)
    assert "File too large" in error


def test_a_pending_save_does_not_keep_the_model_alive(tmp_path):
    model = nn.Linear(40, 40)
    memory = weakref.ref(model.weight.untyped_storage())
    with slow_disk():
        pending = sw.save(tmp_path, model, wait=False)
        del model
        assert memory() is None
    pending.result()


def test_ctrl_c_during_the_copy_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    model = nn.Linear(40, 40)
    sw.save(tmp_path, model)
    before = files_in(tmp_path)
    with monkeypatch.context() as interrupted:
        interrupted.setattr(snapshot, "HostBuffer", lambda _: signal.default_int_handler(2, None))
        with pytest.raises(KeyboardInterrupt):
            sw.save(tmp_path, model, wait=False)
    assert files_in(tmp_path) == before
    sw.save(tmp_path, model, wait=False).result()


ENDS_WITH_A_SAVE_PENDING = """
    import atexit, multiprocessing, resource, signal, sys, threading, time
    atexit.register(print, "the other exit handlers ran", file=sys.stderr)
    import torch
    import shardwise as sw
    from shardwise.checkpoint.records import DataFile

    folder, ending = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    drain, main = DataFile.drain, threading.main_thread()

    def drain_after_the_program(*arguments):
        if "ctrl-c" in ending:
            time.sleep(0.3)
            signal.pthread_kill(main.ident, signal.SIGINT)
        while main.is_alive():
            time.sleep(0.01)
        if "twice" in ending:
            time.sleep(0.3)
            signal.pthread_kill(main.ident, signal.SIGINT)
            time.sleep(100)
        drain(*arguments)

    def save():
        return sw.save(folder, torch.nn.Linear(40, 40), extra={"step": 2}, wait=False)

    if "full disk" in ending:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    if "forked" in ending:
        (worker := multiprocessing.get_context("fork").Process(target=save)).start()
        worker.join()
        print("the worker's status was", worker.exitcode, file=sys.stderr)
        atexit.register(save)
    else:
        DataFile.drain = drain_after_the_program
        pending = save()
    if "ctrl-c" in ending:
        pending.result()
"""


@pytest.mark.parametrize(
    ("ending", "step", "status", "said"),
    [
        ("ctrl-c", 2, -signal.SIGINT, ["KeyboardInterrupt"]),
        ("ctrl-c twice", 1, -signal.SIGINT, ["was interrupted"]),
        ("full disk", 1, 1, ["shardwise: the earlier save", "File too large"]),
        (
            "full disk, in a forked worker and in an exit handler",
            1,
            0,
            ["shardwise: the earlier save", "status was 1", "CheckpointError: cannot write"],
        ),
    ],
)
def test_a_program_that_ends_waits_for_its_save(tmp_path, ending, step, status, said):
    model = nn.Linear(40, 40)
    sw.save(tmp_path, model, extra={"step": 1})
    ended_with, _, errors = finish(start_python(ENDS_WITH_A_SAVE_PENDING, tmp_path, ending))
    assert ended_with == status
    for text in (*said, "the other exit handlers ran"):
        assert text in errors
    assert sw.load(tmp_path, model) == {"step": step}


def save_and_leave(folder, step, killed_rank=None):
    model = sw.shard(nn.Linear(40, 40), 3)
    with slow_disk():
        pending = sw.save(folder, model, extra={"step": step}, wait=False)
        dist.barrier()
        if dist.get_rank() == killed_rank:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.destroy_process_group()
        time.sleep(0.05)
    return repr(pending.exception())


def test_a_save_outlives_the_process_group_but_not_a_killed_rank(tmp_path):
    with Ranks(2) as pair:
        assert pair(save_and_leave, tmp_path, 1) == ["None", "None"]
    for killed in (0, 1):
        with Ranks(2) as pair:
            pair.start(save_and_leave, tmp_path, 2, killed)
            assert "CheckpointError" in pair.results([1 - killed])[0]
        assert sw.load(tmp_path, nn.Linear(40, 40)) == {"step": 1}
