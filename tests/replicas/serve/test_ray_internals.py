import re
from pathlib import Path

import octavo
from octavo.replicas.serve import ray_internals

PRIVATE = re.compile(
    r"\bray[\w.]*\._\w|\bray\.experimental|internal_kv|\bRAY_[A-Za-z]|__internal|_internal_ref"
    r"|\bhandle\._\w|_by_reference|_deployment_id|ray_remote_args_fn|PlainRayHandler"
    r"|_get_global_client|\b_blocking="
)


def test_one_file_names_rays_private_calls_and_settings():
    sources = Path(octavo.__file__).parent.rglob("*.py")
    naming = [path for path in sources if PRIVATE.search(path.read_text())]
    assert naming == [Path(ray_internals.__file__)]
