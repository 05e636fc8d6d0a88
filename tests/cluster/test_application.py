import re
import shutil

import pytest
import ray

from octavo import ConfigError
from octavo.batch.config import StageConfig
from octavo.batch.engines import Engines
from octavo.cluster.application import build_app, deployment_name
from octavo.cluster.config.options import ModelConfig, ServeConfig
from octavo.cluster.local.machine import divide
from octavo.engine.loading.files import ModelFiles
from octavo.replicas.serve.placement import Placement
from tests.support.tiny_models import edit_weights


@pytest.fixture
def cluster(monkeypatch):
    """Call it with each node's GPUs. A node has two cores for each."""

    def set_nodes(*gpus):
        nodes = [{"Alive": True, "Resources": {"CPU": 2 * each, "GPU": each}} for each in gpus]
        nodes.append({"Alive": False, "Resources": {"CPU": 64, "GPU": 64}})
        monkeypatch.setattr(ray, "is_initialized", lambda: True)
        monkeypatch.setattr(ray, "nodes", lambda: nodes)

    return set_nodes


def bundles(ranks, device="cuda", **options):
    engine = {"device": device, "tensor_parallel_size": ranks}
    gateway = build_app({"model": "/none", "engine": engine, **options})._bound_deployment
    _, replicas = gateway.init_args
    return replicas._bound_deployment._replica_config.placement_group_bundles


def test_a_replica_claims_a_gpu_and_a_core_per_rank(cluster):
    cluster(2)
    assert bundles(2, cpus_per_replica=3) == [{"GPU": 2, "CPU": 3}]
    assert bundles(2, "cpu") == [{"CPU": 2}]
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        bundles(2, "cuda:1")


@pytest.mark.parametrize(
    ("nodes", "options", "gpus"),
    [
        ((4, 4, 8), {}, [8]),
        ((2, 2, 4, 6), {}, [4, 4]),
        ((2, 2, 2, 6), {}, [2, 2, 2, 2]),
        ((2, 6), {}, [8]),  # it waits for the cluster to grow
        ((8, 8), {"nodes_per_replica": 2}, [4, 4]),
        ((4, 4), {"nodes_per_replica": 1}, [8]),
    ],
)
def test_a_replica_spans_the_fewest_nodes_that_can_hold_it(cluster, nodes, options, gpus):
    cluster(*nodes)
    assert bundles(8, **options) == [{"GPU": each, "CPU": each} for each in gpus]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"nodes_per_replica": 3}, r"3, which does not divide tensor_parallel_size \(8\)"),
        ({"enable_rl": True}, "enable_rl is not supported for a replica on 2 nodes"),
        ({"enable_rl": True, "nodes_per_replica": 4}, "enable_rl .* on 4 nodes"),
    ],
)
def test_what_cannot_span_nodes_is_refused(cluster, options, problem):
    cluster(4, 4)
    with pytest.raises(ConfigError, match=problem):
        bundles(8, **options)


def test_a_private_ray_has_one_node():
    args = {"model": "m", "nodes_per_replica": 2, "engine": {"tensor_parallel_size": 2}}
    with pytest.raises(ConfigError, match="a private Ray has one node"):
        divide(ServeConfig.parse(args), num_gpus=2, num_cores=2)


@pytest.mark.parametrize(
    ("device", "nodes", "options", "expected"),
    [
        ("cuda", (4, 9), {}, (3, Placement(1, 4, 4))),
        ("cuda", (2, 2, 2, 2, 2), {}, (2, Placement(2, 2, 2))),
        ("cuda", (8, 2), {"nodes_per_replica": 2}, (1, Placement(2, 2, 2))),
        ("cpu", (4, 4), {}, (2, Placement(1, 8, 0))),
        ("cpu", (4, 4, 4), {"nodes_per_replica": 2}, (1, Placement(2, 8, 0))),
    ],
)
def test_a_batch_job_fills_the_cluster(cluster, device, nodes, options, expected):
    cluster(*nodes)
    engine = {"device": device, "tensor_parallel_size": 4}
    engines = Engines.on_cluster(StageConfig(model="m", engine=engine, **options))
    assert (engines.replicas, engines.placement) == expected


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
    assert bundles(1, "auto") == [{"CPU": 1}]
    assert "scaled to zero, set the engine's device to cuda" in caplog.text
