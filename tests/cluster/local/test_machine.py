from pathlib import Path

import pytest

from octavo import ConfigError
from octavo.cli.launch import _fetch_all
from octavo.cluster.config.options import ServeConfig
from octavo.cluster.local.machine import divide


def test_a_machine_is_divided_among_all_ranks():
    def config():
        grouped = {"model": "a", "replicas": 2, "engine": {"tensor_parallel_size": 2}}
        scaling = {"model": "b", "autoscaling": {"max_replicas": 4}}
        return ServeConfig.parse({"models": [grouped, scaling]})

    assert divide(divided := config(), num_gpus=6, num_cores=17) == {"num_cpus": 16, "num_gpus": 6}
    assert [model.cpus_per_replica for model in divided.models] == [4, 2]
    with pytest.raises(ConfigError, match=r"need 5 GPU\(s\), but 4"):
        divide(config(), num_gpus=4, num_cores=16)


def test_all_replicas_of_a_machine_must_fit_at_once(tiny, monkeypatch):
    def check(replicas):
        args = {"model": tiny("llama"), "replicas": replicas, "engine": {"device": "cpu"}}
        _fetch_all(ServeConfig.parse(args))

    size = Path(tiny("llama"), "model.safetensors").stat().st_size
    monkeypatch.setattr("octavo.engine.runtime.memory.free_host_memory", lambda: 2 * size)
    check(replicas=2)
    with pytest.raises(ConfigError, match="the weights need at least"):
        check(replicas=3)


def test_the_host_tiers_of_all_replicas_must_fit_at_once(tiny, monkeypatch):
    def check(replicas):
        args = {"model": tiny("llama"), "replicas": replicas, "engine": {"kv_offloading_size": 64}}
        _fetch_all(ServeConfig.parse(args))

    monkeypatch.setattr("octavo.kernels.host_memory.free_host_memory", lambda: 100 * 2**30)
    check(replicas=1)
    with pytest.raises(ConfigError, match=r"128\.0 GiB for all replicas, but 100\.0"):
        check(replicas=2)
