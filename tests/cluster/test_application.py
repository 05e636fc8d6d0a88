import re
import shutil

import pytest
import ray

from octavo import ConfigError
from octavo.cluster.application import _bundle, build_app, deployment_name
from octavo.cluster.config.options import ModelConfig
from octavo.engine.config import EngineConfig
from octavo.engine.loading.files import ModelFiles
from tests.support.tiny_models import edit_weights


def test_a_replica_claims_a_gpu_and_a_core_per_rank():
    def bundle(device, cpus=None):
        return _bundle(EngineConfig("m", device=device, tensor_parallel_size=2), cpus)

    assert (bundle("cuda", 3), bundle("cpu")) == ({"GPU": 2, "CPU": 3}, {"CPU": 2})
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        bundle("cuda:1")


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


def test_falling_back_to_cpus_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 8})
    assert _bundle(EngineConfig("m"), None) == {"CPU": 1}
    assert "scaled to zero, set the engine's device to cuda" in caplog.text
