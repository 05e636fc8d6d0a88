import re
from pathlib import Path

import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from octavo import ConfigError
from octavo.cli.serve import _plan
from octavo.cluster.application import build_app
from octavo.cluster.config.options import ModelConfig, ServeConfig
from octavo.cluster.config.serve_file import read_serve_file

CONFIGS = Path(__file__).parents[3] / "configs"
CPU = (CONFIGS / "cpu.yaml").read_text()


@pytest.mark.parametrize(
    "path", sorted({*CONFIGS.glob("*.yaml")} - {CONFIGS / "batch.yaml"}), ids=lambda path: path.name
)
def test_every_shipped_file_suits_both_commands(path, tmp_path, monkeypatch):
    content, *_ = yaml.safe_load_all(path.read_text())
    if content.get("kind") == "RayService":
        assert ray.__version__.startswith(content["spec"]["rayClusterConfig"]["rayVersion"][:-1])
        (path := tmp_path / "inner.yaml").write_text(content["spec"]["serveConfigV2"])
    [application] = ServeDeploySchema(**yaml.safe_load(path.read_text())).applications
    assert read_serve_file(path).applications[0].args == ServeConfig.parse(application.args)
    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr(ray, "is_initialized", lambda: True)
        patch.setattr(ray, "cluster_resources", lambda: {"GPU": 8})
        patch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 8, "GPU": 8}}])
        assert isinstance(build_app(application.args), ray.serve.Application)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"replica": 2}, "'replica' .* did you mean 'replicas'"),
        ({"gateway": 2}, "did you mean 'gateways'"),
        ({"dtype": "float16"}, "'dtype' belongs under 'engine'"),
        ({"max_replicas": 2}, "belongs under 'autoscaling'"),
        ({"engine": {"dtpye": "float16"}}, "engine: .*did you mean 'dtype'"),
        ({"engine": {"dtype": "bfloat32"}}, "float32, float16, bfloat16"),
        ({"engine": {"block_size": "big"}}, "engine: block_size: "),
        ({"autoscaling": {"max_replica": 2}}, "autoscaling: .*did you mean 'max_replicas'"),
        ({"autoscaling": {"min_replicas": 3, "max_replicas": 2}}, "at most max_replicas"),
        ({"autoscaling": {"max_replicas": 2}, "replicas": 1}, "not both"),
        ({"routing": "random"}, "routing: .*'least_loaded'"),
        ({"replicas": 0}, "replicas: "),
        ({"version": 2}, "version: "),
        ({"allowed_origins": ["example.com"]}, "allowed_origins.0: .*such as https://"),
        ({"silence_timeout_s": 0}, "silence_timeout_s: "),
        ({"models": [{"model": "n"}]}, "'model' belongs in an entry of 'models'"),
        ({"model": None, "models": [{"model": "a"}, {"modle": "b"}]}, "models.1: .*mean 'model'"),
        ({"model": None, "models": [{"model": "a"}, {"model": "a"}]}, "two models are called 'a'"),
    ],
)
def test_mistakes_are_named(args, message):
    with pytest.raises(ConfigError, match=message):
        ServeConfig.parse({"model": "m", **args})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("http_options", "http_option", "did you mean 'http_options'"),
        ("port:", "prot:", "http_options: .*did you mean 'port'"),
        ("max_model_len", "max_model_length", "args: engine: .*did you mean 'max_model_len'"),
        ("    args:", "    runtime_env: {}\n    args:", "'runtime_env' here; use `serve deploy`"),
        ("      replicas: 2", "      replicas: 2\n      replicas: 3", "line 18: .*given twice"),
        ("      replicas", "\treplicas", "line 17: not valid YAML"),
        (CPU, "", "must be a mapping"),
    ],
)
def test_mistakes_in_a_file_are_named(tmp_path, old, new, message):
    (path := tmp_path / "a.yaml").write_text(CPU.replace(old, new))
    with pytest.raises(ConfigError, match=f"{re.escape(str(path))}.*{message}"):
        read_serve_file(path)


def test_a_file_saved_on_windows_and_flags_over_it(tmp_path):
    (path := tmp_path / "a.yaml").write_bytes(CPU.replace("\n", "\r\n").encode("utf-16"))
    plan = _plan(path, {"port": 9, "replicas": 3, "dtype": "float16"})
    [model] = plan.applications[0].args.models
    assert (plan.http_options.port, model.replicas, model.cpus_per_replica) == (9, 3, 1)
    assert model.engine == {"device": "cpu", "max_model_len": 1024, "dtype": "float16"}


def test_paths_are_resolved_where_they_are_given(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("model", "adapter", "template"):
        (tmp_path / name).touch()
    paths = {"model": "~/model", "chat_template": "template", "lora_modules": {"a": "~/adapter"}}
    engine = {"tokenizer": "a/hub-name", "speculative_config": {"model": "model"}}
    model = ModelConfig.parse(paths | {"engine": engine})
    model.make_paths_absolute()
    resolved = [model.model, model.lora_modules["a"], model.chat_template]
    assert resolved == [str(tmp_path / name) for name in ("model", "adapter", "template")]
    assert (model.name, model.engine["tokenizer"]) == ("~/model", "a/hub-name")
    assert model.engine_config().for_draft().model == model.model
