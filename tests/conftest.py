import atexit
import gc
import os
import shutil
from contextlib import ExitStack
from functools import cache

import pytest
import torch
from hypothesis import settings

from tests.support.interpreter import speed_up_triton_interpreter
from tests.support.ray_starts import RayStarts
from tests.support.sweeps import is_sweep

# These are read on import, so they are set before any test module is collected.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a stray call would start a Ray that is not quiet
# Ray's workers and their engines would run at nice 15, and starve beside the other test worker.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
os.environ["REPORTER_UPDATE_INTERVAL_MS"] = "600000"  # of a Ray node's survey of its processes
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each run
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    speed_up_triton_interpreter()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# These start first, so that no worker is left alone with a long group at the end.
_LONGEST_GROUPS = [
    "ray",
    "test_harness",
    "openai",
    "test_families",
    "test_equivalence",
    "test_gpu_check",
    "test_real_checkpoints",
    "test_triton_compiles",
    "test_bench",
]
# Serve's tests come before Ray Data's, whose idle workers may have loaded torch.
_ORDER_ON_SHARED_RAY = [
    "test_cluster",
    "test_scaling",
    "test_lost_replicas",
    "test_rollouts",
    "test_on_ray",
]

_running_rays = []
_ray_cleanup = ExitStack()


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers are below this process
        config.pluginmanager.register(RayStarts())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make lives to the end, so the garbage collector need never walk it."""
    atexit.register(gc.unfreeze)  # or Triton's bindings report leaks
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=_position)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
        if is_sweep(item.name):
            item.add_marker(pytest.mark.sweep)


def _group_of(item):
    """A group stays on one worker, for its fixtures."""
    if item.get_closest_marker("ray"):
        return "ray"
    shares_an_engine = item.path.parent.name in ("batch", "openai")
    return item.path.parent.name if shares_an_engine else item.path.stem


def _position(item):
    return _index(_LONGEST_GROUPS, _group_of(item)), _index(_ORDER_ON_SHARED_RAY, item.path.stem)


def _index(names, name):
    return names.index(name) if name in names else len(names)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """The shared Ray ends with its last test: it takes CPU when idle, and changes `os.environ`."""
    try:
        return (yield)
    finally:
        if nextitem is None or "shared_ray" not in nextitem.fixturenames:
            _running_rays.clear()
            _ray_cleanup.close()


def pytest_unconfigure():
    _ray_cleanup.close()  # after an interrupted run


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Each engine that closes runs a full collection, which can skip what earlier files left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def several_threads():
    """`scripts/test` gives torch one thread. This is for tests of what several compute."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, 2))
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def shared_ray():
    """One Ray for the files in `_ORDER_ON_SHARED_RAY`. Each removes what it adds."""
    from tests.support.ray_nodes import running_ray

    if not _running_rays:
        _running_rays.append(_ray_cleanup.enter_context(running_ray()))
    return _running_rays[0]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` is the folder of a small random checkpoint, saved by transformers."""
    from tests.support.tiny_models import save_tiny_model

    root = tmp_path_factory.mktemp("models")
    return lambda name: (
        str(root / name) if (root / name).exists() else save_tiny_model(name, root / name)
    )


@pytest.fixture(scope="session")
def quantized(tiny, tmp_path_factory):
    """`quantized(name, format)` is a tiny checkpoint in that format, and its unpacked twin."""
    from tests.support.quantized_models import save_quantized

    return cache(lambda name, kind: save_quantized(tiny(name), tmp_path_factory.mktemp("q"), kind))


@pytest.fixture(scope="session")
def pooling_model(tiny, tmp_path_factory):
    """`pooling_model(name, head)` is a tiny encoder or decoder with that head."""
    from tests.support.pooling_models import save_pooling_model

    @cache
    def save(name, head, **settings):
        return save_pooling_model(tiny, name, head, tmp_path_factory.mktemp(head), **settings)

    return save


@pytest.fixture(scope="session")
def long_llama(tiny, tmp_path_factory):
    """The tiny Llama, with positions for streams that outlast a test."""
    from tests.support.tiny_models import edit_config

    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("long") / "llama")
    edit_config(folder, max_position_embeddings=100_000)
    return str(folder)


@pytest.fixture(scope="session")
def gpt2():
    from octavo import LLM
    from tests.support.names import GPT2

    with LLM(GPT2, dtype="float32", num_kv_blocks=256) as llm:
        yield llm


@pytest.fixture
def as_with_amx(monkeypatch):
    """Large bfloat16 products go to oneDNN, which emulates the instructions if it can."""
    can_pack = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    monkeypatch.setattr("octavo.kernels.cpu.onednn.IS_FASTER", True)
    monkeypatch.setattr("octavo.kernels.cpu.onednn.CAN_PACK", can_pack)
    return can_pack
