import pytest
import torch
import torch.distributed as dist

from shardwise.schedule.state import slices
from support import deepspeed_runs, engines
from support.ranks import Launcher

pytest_plugins = ["support.gpu_plugin"]

# The tensors are tiny, and idle OpenMP threads spin on the cores that lanes and ranks need.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="run the whole contract battery, and the slowest tests",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(
            items=[i for i in items if i.get_closest_marker("exhaustive")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(scope="session", autouse=True)
def own_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def no_process_group_outlives_its_file():
    """`sw.shard` makes a group of one rank, which would change what torch does in later files."""
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n, function, ...)` calls a test module's function on n real gloo ranks."""
    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.fixture(scope="session")
def gpu_ranks():
    """The same on NCCL, with a GPU for each rank."""
    launcher = Launcher("nccl")

    def launch(size, *arguments, **keywords):
        if torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        return launcher(size, *arguments, **keywords)

    yield launch
    launcher.close()


@pytest.fixture(scope="session")
def deepspeed():
    """Ranks of their own, since importing DeepSpeed changes a process."""
    if not deepspeed_runs.IS_INSTALLED:
        pytest.skip("needs DeepSpeed, which make test installs")
    launcher = Launcher()
    yield lambda size, function, *arguments: launcher(size, function, *arguments)[0]
    launcher.close()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(slices, "CHUNK_BYTES", engines.SMALL_CHUNK_BYTES)


@pytest.fixture
def slow_streams():
    with engines.slow_streams():
        yield


@pytest.fixture(params=["cpu", "slow_streams", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, small_chunks):
    if request.param == "slow_streams":
        request.getfixturevalue("slow_streams")
        return "cpu"
    return request.param
