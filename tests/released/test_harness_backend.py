"""lm-evaluation-harness gets the release's answers from `octavo.harness`."""

import json

from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

import octavo.harness  # noqa: F401  (registers the backend)
from tests.support.released import RELEASED, approximately

STORED = json.loads((RELEASED / "harness.json").read_text())


def test_every_kind_of_request():
    arguments = STORED["model_args"] | {"pretrained": str(RELEASED / "job/model")}
    backend = get_model("octavo").create_from_arg_obj(arguments)
    assert {name: getattr(backend, name) for name in STORED["attributes"]} == STORED["attributes"]
    for kind, stored in STORED["calls"].items():
        requests = [Instance(kind, {}, tuple(each), 0) for each in stored["requests"]]
        results = json.loads(json.dumps(getattr(backend, kind)(requests)))
        assert results == approximately(stored["results"], tolerance=1e-3), kind
