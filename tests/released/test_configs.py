"""YAML files that the release accepted still mean what they meant to it."""

import json
from dataclasses import asdict

import pytest

from octavo.batch.config import YAML_SECTIONS, BatchConfig
from octavo.cluster.application import deployment_name
from octavo.cluster.config.serve_file import read_serve_file
from octavo.cluster.config.yaml_file import read_yaml
from tests.support.released import RELEASED

PARSED = json.loads((RELEASED / "parsed.json").read_text())


def as_json(value):
    return json.loads(json.dumps(value))


def without_new_options(now, released):
    if isinstance(released, dict):
        return {key: without_new_options(now[key], released[key]) for key in released}
    if isinstance(released, list):
        return [without_new_options(*pair) for pair in zip(now, released, strict=True)]
    return now


@pytest.mark.parametrize("name", ["serve.yaml", "serve-shipped.yaml"])
def test_a_serve_file(name):
    serve_file = read_serve_file(RELEASED / name)
    models = serve_file.applications[0].args.models
    now = {
        "options": serve_file.model_dump(),
        "engines": [asdict(model.engine_config()) for model in models],
        "deployments": [deployment_name(model) for model in models],
    }
    assert without_new_options(as_json(now), PARSED[name]) == PARSED[name]


@pytest.mark.parametrize("name", ["batch.yaml", "batch-shipped.yaml"])
def test_a_batch_file(name):
    config = BatchConfig.parse(read_yaml(RELEASED / name, *YAML_SECTIONS))
    released = PARSED[name]
    now = {"options": config.model_dump(), "engine": asdict(config.engine_config())}
    for section, values in as_json(now).items():
        assert without_new_options(values, released[section]) == released[section]
    # These identify a job, so one more would keep its checkpoint from resuming.
    assert as_json(config.identity_settings()) == released["identity"]
