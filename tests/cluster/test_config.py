import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from octavo import LLM, ConfigError, SamplingParams
from octavo.cli.launch import _check_memory
from octavo.cli.serve import _plan
from octavo.cluster.application import _bundle, build_app, deployment_name
from octavo.cluster.config.options import ModelConfig, ServeConfig
from octavo.cluster.config.serve_file import read_serve_file
from octavo.cluster.gateway.metrics import Metrics
from octavo.cluster.gateway.served_model import ServedModel
from octavo.cluster.local.machine import divide
from octavo.cluster.routing.replica_set import ReplicaSet
from octavo.engine.config import EngineConfig
from octavo.engine.loading.files import ModelFiles
from octavo.records.files import File
from octavo.replicas.serve.adapter_store import AdapterStore
from tests.support.tiny_models import edit_weights

CONFIGS = Path(__file__).parents[2] / "configs"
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


def test_a_replica_claims_a_gpu_and_a_core_per_rank():
    def bundle(device, cpus=None):
        return _bundle(EngineConfig("m", device=device, tensor_parallel_size=2), cpus)

    assert (bundle("cuda", 3), bundle("cpu")) == ({"GPU": 2, "CPU": 3}, {"CPU": 2})
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        bundle("cuda:1")


def test_a_machine_is_divided_among_all_ranks():
    def config():
        grouped = {"model": "a", "replicas": 2, "engine": {"tensor_parallel_size": 2}}
        scaling = {"model": "b", "autoscaling": {"max_replicas": 4}}
        return ServeConfig.parse({"models": [grouped, scaling]})

    assert divide(divided := config(), num_gpus=6, num_cores=17) == {"num_cpus": 16, "num_gpus": 6}
    assert [model.cpus_per_replica for model in divided.models] == [4, 2]
    with pytest.raises(ConfigError, match=r"need 5 GPU\(s\), but 4"):
        divide(config(), num_gpus=4, num_cores=16)


def test_only_other_weights_get_another_deployment():
    def name(model="a/b", **engine):
        config = {"model": model, "served_model_name": "m #1", "engine": engine}
        return deployment_name(ModelConfig.parse(config))

    assert name() == name(max_num_seqs=1)
    assert len({name(), name("a/c"), name(revision="v2")}) == 3
    assert re.fullmatch(r"m-1-\w{6}", name())


def test_a_checkpoint_replaced_in_place_gets_another_deployment(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    model = ModelConfig(model=str(folder))
    before = deployment_name(model)
    edit_weights(folder, lambda weights: None)
    assert deployment_name(model) == before
    edit_weights(folder, lambda weights: weights["model.norm.weight"].add_(1))
    assert deployment_name(model) != before


def test_a_branch_that_has_moved_gets_another_deployment(tmp_path, monkeypatch):
    def built_at(commit):
        monkeypatch.setattr(ModelFiles, "folder", lambda _: tmp_path / commit)
        gateway = build_app({"model": "a/b", "engine": {"device": "cpu"}})._bound_deployment
        config, replicas = gateway.init_args
        assert config.models[0].engine_config().revision == commit  # for the gateway's tokenizer
        assert replicas._bound_deployment.init_args[0].revision == commit
        return replicas._bound_deployment.name

    assert built_at("old") == built_at("old") != built_at("new")


def test_paths_are_resolved_where_they_are_given(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("model", "adapter", "template"):
        (tmp_path / name).touch()
    paths = {"model": "~/model", "chat_template": "template", "lora_modules": {"a": "~/adapter"}}
    model = ModelConfig.parse(paths | {"engine": {"tokenizer": "a/hub-name"}})
    model.make_paths_absolute()
    resolved = [model.model, model.lora_modules["a"], model.chat_template]
    assert resolved == [str(tmp_path / name) for name in ("model", "adapter", "template")]
    assert (model.name, model.engine["tokenizer"]) == ("~/model", "a/hub-name")


def test_falling_back_to_cpus_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 8})
    assert _bundle(EngineConfig("m"), None) == {"CPU": 1}
    assert "scaled to zero, set the engine's device to cuda" in caplog.text


def test_all_replicas_of_a_machine_must_fit_at_once(tiny, monkeypatch):
    def check(replicas):
        args = {"model": tiny("llama"), "replicas": replicas, "engine": {"device": "cpu"}}
        _check_memory(ServeConfig.parse(args))

    size = Path(tiny("llama"), "model.safetensors").stat().st_size
    monkeypatch.setattr("octavo.engine.runtime.memory._free_host_memory", lambda: 2 * size)
    check(replicas=2)
    with pytest.raises(ConfigError, match="the weights need at least"):
        check(replicas=3)


@pytest.mark.parametrize("name", ["trust_remote_code", "enable_prefix_caching", "enforce_eager"])
def test_text_is_not_a_boolean(name):
    with pytest.raises(ConfigError, match=f"{name} must be true or false, got 'false'"):
        LLM("m", **{name: "false"})


@pytest.mark.parametrize(
    "uri",
    [
        "s3://KEY:se/cret@bucket/in.jsonl",
        "no://KEY:secret@host/in.jsonl",
        "no://host/in?sig=secret",
    ],
)
def test_an_error_shows_no_secret_of_a_uri(uri):
    with pytest.raises(ConfigError, match="cannot open") as error:
        File.at(uri)
    assert "cret" not in str(error.value)


async def test_gateways_with_one_engine_seed_draw_different_samples(tiny):
    async def first_seed(gateway, num_gateways):
        pool = SimpleNamespace(replica_set=ReplicaSet(), limits=AsyncMock(return_value=limits))
        model = ServedModel(config, None, pool, AdapterStore({}, 1), Metrics(gateway), num_gateways)
        return (await model.request_builder()).build("r", [1], SamplingParams()).seed

    config = ModelConfig(model=tiny("llama"), engine={"seed": 3})
    limits = LLM(config.model, device="cpu")._engine.limits
    assert await first_seed("a", 1) == await first_seed("b", 1)
    assert await first_seed("a", 2) != await first_seed("b", 2)
