"""An option's type reads its text."""

import pytest

from octavo import ConfigError
from octavo.batch.config import YAML_SECTIONS, BatchConfig
from octavo.cluster.config.serve_file import IMPORT_PATH, read_serve_file
from octavo.cluster.config.yaml_file import read_yaml


def batch_config(tmp_path, text):
    path = tmp_path / "job.yaml"
    path.write_text(f"input: 2024-01-31\noutput: 1.10\nmodel: m\nversion: '1'\n{text}")
    return BatchConfig.parse(read_yaml(path, *YAML_SECTIONS))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("max_tokens: 0100", 100),
        ("max_tokens: 089", 89),
        ("max_tokens: 1_000", 1000),
        ("temperature: 1e-3", 0.001),
        ("ignore_eos: no", False),
        ("stop: no", ["no"]),
        ("stop: [On, 007, 1.50, 12:30, =, 'null']", ["On", "007", "1.50", "12:30", "=", "null"]),
        ("stop: null", []),
        ("logit_bias: {010: 1}", {10: 1.0}),
        ("structured_outputs: {choice: [yes, no, 1]}", {"choice": '["yes","no","1"]'}),
        ("structured_outputs: {json: {const: {model: 1}}}", {"json": '{"const":{"model":1}}'}),
    ],
)
def test_sampling(tmp_path, line, expected):
    [value] = batch_config(tmp_path, f"sampling:\n  {line}").sampling.values()
    assert value == expected


def test_names_stay_as_written_even_beside_an_alias(tmp_path):
    config = batch_config(tmp_path, "engine: {revision: &both 0123456, seed: *both}")
    engine = config.engine_config()
    assert (config.input, config.output) == ("2024-01-31", "1.10")
    assert (engine.revision, engine.seed) == ("0123456", 123456)


def test_a_serve_file(tmp_path):
    args = "{model: m, api_key: 0123, lora_modules: {1: 2.0}, engine: {revision: 1e23456}}"
    path = tmp_path / "serve.yaml"
    path.write_text(f"applications:\n- {{name: no, import_path: '{IMPORT_PATH}', args: {args}}}")
    [application] = read_serve_file(path).applications
    [model] = application.args.models
    assert (application.name, application.args.api_key) == ("no", "0123")
    assert (model.lora_modules, model.engine["revision"]) == ({"1": "2.0"}, "1e23456")


@pytest.mark.parametrize("text", ["replicas: 2024-13-45", "sampling: &a {x: *a}"])
def test_what_yaml_cannot_build_is_named(tmp_path, text):
    with pytest.raises(ConfigError, match=r"job\.yaml: not valid YAML"):
        batch_config(tmp_path, text)
