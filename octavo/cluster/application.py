"""The Serve application: gateways in front of one deployment of replicas per model."""

import hashlib
import re
from contextlib import suppress
from typing import Any

from ray import serve

from octavo.cluster.config.options import ModelConfig, ServeConfig
from octavo.cluster.gateway.deployment import Gateway
from octavo.cluster.rl.deployments import CoordinatorDeployment, FollowingReplica
from octavo.cluster.routing.router import PrefixRouter
from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError
from octavo.engine.loading.files import ModelFiles
from octavo.engine.loading.source import fingerprint
from octavo.replicas.process.heartbeat import HEARTBEAT_PERIOD_S
from octavo.replicas.serve.autoscaling import ScalingPolicy
from octavo.replicas.serve.deployment import Replica
from octavo.replicas.serve.placement import STRATEGY, Placement
from octavo.replicas.serve.ray_internals import ON_HEAD_NODE, STREAMING

_ENVIRONMENT = {"runtime_env": {"env_vars": STREAMING}}
_COMMON: dict[str, Any] = {
    "max_ongoing_requests": 2**20,  # Serve's 5 would starve a batch; the gateway bounds the queue
    "logging_config": {"enable_access_log": False},
}


def build_app(args: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve YAML file. `args` are those of `ServeConfig`."""
    config = ServeConfig.parse(args)
    for model in config.models:
        _pin_revision(model)
    # A stream outlives its replica, but not its gateway; and the cluster does not outlive its head.
    resources = ON_HEAD_NODE if config.gateways_on_head else {}
    gateway = serve.deployment(
        Gateway,
        num_replicas=config.gateways,
        max_surge_percent=100,  # an update starts the new ones first
        ray_actor_options={"num_cpus": 0, "resources": resources, **_ENVIRONMENT},
        graceful_shutdown_timeout_s=config.drain_timeout_s,
        **_COMMON,
    )
    coordinators = {model.name: _coordinator(model) for model in config.models if model.enable_rl}
    replicas = [_replicas(model, coordinators.get(model.name)) for model in config.models]
    return gateway.bind(config, *replicas, coordinators=coordinators)


def deployment_name(model: ModelConfig) -> str:
    """Other weights get another deployment, so that a rolling update never mixes two models."""
    engine = model.engine_config()
    identity = repr(
        (model.name, engine.model, engine.revision, engine.tokenizer, engine.block_size)
    )
    identity += fingerprint(engine.model) or ""
    label = re.sub(r"\W+", "-", model.name, flags=re.ASCII).strip("-")[-40:]
    return f"{label}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"


def _coordinator(model: ModelConfig) -> serve.Application:
    return serve.deployment(
        CoordinatorDeployment,
        name=f"{deployment_name(model)}-coordinator",
        # Its files are on this node, and the cluster does not outlive it.
        ray_actor_options={"num_cpus": 0, "resources": ON_HEAD_NODE, **_ENVIRONMENT},
        **_COMMON,
    ).bind(lease_s=model.silence_timeout_s)


def _replicas(model: ModelConfig, coordinator: serve.Application | None) -> serve.Application:
    engine = model.engine_config()
    placement = Placement.of(engine, model.cpus_per_replica, model.nodes_per_replica)
    model.check_may_span(placement.num_nodes)
    arguments = [engine] if coordinator is None else [engine, coordinator]
    return serve.deployment(
        Replica if coordinator is None else FollowingReplica,
        name=deployment_name(model),
        placement_group_bundles=placement.bundles,
        placement_group_strategy=STRATEGY if placement.num_nodes > 1 else "PACK",
        # The replica's actor holds the first bundle for the ranks on its node.
        ray_actor_options={"num_cpus": placement.cpus, "num_gpus": placement.gpus, **_ENVIRONMENT},
        request_router_config={
            "request_router_class": PrefixRouter,
            "request_routing_stats_period_s": 2 * HEARTBEAT_PERIOD_S,
        },
        max_surge_percent=model.max_surge_percent,
        health_check_period_s=1,
        health_check_timeout_s=max(model.silence_timeout_s, 5),  # three in a row must fail
        graceful_shutdown_timeout_s=model.drain_timeout_s,
        **_scale(model, engine),
        **_COMMON,
    ).bind(
        *arguments,
        fingerprint=fingerprint(engine.model),
        cpus=placement.cpus,
        lora_modules=model.lora_modules,
        silence_timeout_s=model.silence_timeout_s,
        placement=placement,
    )


def _pin_revision(model: ModelConfig) -> None:
    """A branch on the hub may move between the start of one replica and that of the next."""
    files = ModelFiles(model.model, model.engine_config().revision)
    with suppress(ConfigError):  # the replicas will say what is wrong
        if not files.is_folder:
            model.engine["revision"] = files.folder().name


def _scale(model: ModelConfig, engine: EngineConfig) -> dict[str, Any]:
    if model.autoscaling is None:
        return {"num_replicas": model.max_replicas}
    targets = {"target_queued_tokens", "target_kv_usage"}
    policy = {
        "policy_function": ScalingPolicy,
        "policy_kwargs": model.autoscaling.model_dump(include=targets),
    }
    return {
        "autoscaling_config": {
            **model.autoscaling.model_dump(exclude=targets),
            "policy": policy,
            "target_ongoing_requests": engine.max_num_seqs,
            "metrics_interval_s": 1,
            "look_back_period_s": 5,
        }
    }
