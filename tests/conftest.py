import os

import pytest
import torch
from hypothesis import settings

# These are read on import, so they are set before any test module is collected.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a stray call would start a Ray that is not quiet
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file stays on one worker, for its fixtures. Ray's tests take longest, so they go first."""
    items.sort(key=lambda item: not item.get_closest_marker("ray"))
    for item in items:
        group = "ray" if item.get_closest_marker("ray") else _group_of(item.path)
        item.add_marker(pytest.mark.xdist_group(group))


def _group_of(path):
    shares_an_engine = path.parent.name in ("batch", "openai")
    return path.parent.name if shares_an_engine else path.stem


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` is the folder of a small random checkpoint, saved by transformers."""
    from tests.support.tiny_models import save_tiny_model

    root = tmp_path_factory.mktemp("models")
    return lambda name: (
        str(root / name) if (root / name).exists() else save_tiny_model(name, root / name)
    )


@pytest.fixture(scope="session")
def gpt2():
    from octavo import LLM
    from tests.support.names import GPT2

    with LLM(GPT2, dtype="float32", num_kv_blocks=256) as llm:
        yield llm
