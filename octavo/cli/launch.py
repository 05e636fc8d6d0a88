"""Brings up what `octavo serve` has planned, and keeps it up until it is stopped."""

import json
import logging
import os
import re
import shlex
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from octavo.cli.progress import console, stage
from octavo.cli.signals import ignore_signals, stop_on_signals
from octavo.engine.errors import ConfigError, redacted
from octavo.replicas.serve import ray_internals

if TYPE_CHECKING:
    from octavo.cluster.config.options import ModelConfig, ServeConfig
    from octavo.cluster.config.serve_file import ServeFile


_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_POOLING_ROUTES = {"embed": "/v1/embeddings", "classify": "/classify"}


class _Fetched(NamedTuple):
    host_bytes: int  # of the weights of all replicas that start at once
    route: str  # for an example


def launch(plan: "ServeFile", address: str | None) -> None:
    _warn_if_exposed(plan)
    for model in plan.applications[0].args.models:
        model.make_paths_absolute()
    stop_on_signals()
    try:
        with ExitStack() as stack:
            if address is None:
                _check_listeners(plan)
                resources, route = _prepare_machine(plan.applications[0].args)
                logs = _start_private_ray(resources, plan, stack)
            else:
                route = _COMPLETIONS  # a guess, since only the cluster needs to see the model
                logs = stack.enter_context(_connected(address, plan))
            stop_on_signals()  # Ray has put in a handler of its own
            _start(plan, logs, is_private=address is None)
            with suppress(KeyboardInterrupt):
                _announce(plan, logs, route)
                while True:
                    signal.pause()
            stop_on_signals()  # a second signal cuts the drain short
            _drain(plan, is_private=address is None)
    except KeyboardInterrupt:
        pass
    console.print("Stopped.")


def connect(address: str) -> None:
    import ray

    with stage(f"Connecting to {redacted(address, address)}"):
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            problem = f"cannot connect to Ray at {address}: {error}"
            raise ConfigError(redacted(problem, address)) from None
    logging.getLogger("ray.serve").disabled = True  # in this process, it only narrates


def _warn_if_exposed(plan: "ServeFile") -> None:
    from octavo.cluster.local.machine import is_loopback

    config = plan.applications[0].args
    if config.key is not None:
        return
    hosts = [plan.http_options.host]
    if config.grpc_port:
        hosts.append(config.grpc_host)
    exposed = [host for host in hosts if not is_loopback(host)]
    if exposed:
        console.print(
            f"warning: there is no API key, so anyone who can reach {exposed[0]} can use this"
            " server. Set OCTAVO_API_KEY or --api-key."
        )


def _check_listeners(plan: "ServeFile") -> None:
    from octavo.cluster.local.machine import check_port
    from octavo.protocols.tls import check_tls

    config = plan.applications[0].args
    http = plan.http_options
    check_port(http.host, http.port)
    check_tls("HTTP", http.ssl_certfile, http.ssl_keyfile)
    if config.grpc_port is not None:
        if config.grpc_port == http.port:
            raise ConfigError(f"HTTP and gRPC cannot share port {config.grpc_port}")
        check_port(config.grpc_host, config.grpc_port, "--grpc-port")
        check_tls("gRPC", config.grpc_certfile, config.grpc_keyfile, config.grpc_client_ca)


def _prepare_machine(config: "ServeConfig") -> tuple[dict[str, int], str]:
    """Returns Ray's resources, and a route that the first model serves."""
    from octavo.cluster.local.machine import divide

    with stage(f"Fetching {', '.join(model.model for model in config.models)}"):
        import torch

        resources = divide(config, torch.cuda.device_count(), torch.get_num_threads())
        fetched = _fetch_all(config)
    if not any(model.loads_adapters for model in config.models):
        os.environ["HF_HUB_OFFLINE"] = "1"  # everything is on disk by now
    return resources, fetched[0].route


def _start_private_ray(resources: dict[str, int], plan: "ServeFile", stack: ExitStack) -> str:
    """Returns the folder of its logs."""
    from octavo.cluster.local.embedded_ray import embedded_ray
    from octavo.cluster.local.listener import offering_listener

    stack.enter_context(offering_listener(plan.http_options))
    with stage("Starting Ray"):
        return stack.enter_context(embedded_ray(**resources))


@contextmanager
def _connected(address: str, plan: "ServeFile") -> Iterator[str]:
    """Yields where the logs are. On leaving, deletes the application and nothing else."""
    from ray import serve

    connect(address)
    name = plan.applications[0].name
    if name in serve.status().applications:
        raise ConfigError(f"the cluster already runs {name!r}; update it with `serve deploy`")
    waits = True
    try:
        yield "each node's Ray folder"
    except KeyboardInterrupt:  # calls may still be running, and Serve would wait for them
        waits = False
        raise
    finally:
        if name in serve.status().applications:
            ray_internals.delete_application(name, wait=waits)


def _fetch_all(config: "ServeConfig") -> list[_Fetched]:
    from octavo.engine.runtime.memory import check_weights_fit
    from octavo.kernels.collectives import Group

    _check_host_tiers(config)
    fetched = [_fetch(model) for model in config.models]
    # Replicas start together, so each would see room for itself.
    check_weights_fit(sum(each.host_bytes for each in fetched), Group())
    return fetched


def _check_host_tiers(config: "ServeConfig") -> None:
    """Each replica checks its own too, but cannot know of the others'."""
    from octavo.kernels.host_memory import free_host_memory

    needed = 0.0
    for model in config.models:
        needed += model.max_replicas * (model.engine_config().kv_offloading_size or 0)
    free = free_host_memory() / 2**30
    if needed > free:
        raise ConfigError(
            f"kv_offloading_size needs {needed:.1f} GiB for all replicas,"
            f" but {free:.1f} GiB are free"
        )


def _fetch(model: "ModelConfig") -> _Fetched:
    """Download the model once for all replicas."""
    from octavo.calls.lora import load_adapter
    from octavo.engine.models.description import describe
    from octavo.engine.runtime.assembly import stored_weights
    from octavo.engine.runtime.memory import weight_bytes
    from octavo.text.tokenizer import load_tokenizer

    for name, path in model.lora_modules.items():
        load_adapter(path, f"the adapter {name!r}")
    engine = model.engine_config()
    tokenizer = load_tokenizer(engine)
    description = describe(engine, tokenizer)
    host_bytes = 0
    for options, own in [(engine, description), (engine.for_draft(), description.draft)]:
        if options is not None and own is not None and options.load_format != "dummy":
            tensors = stored_weights(options, own, own.source(options.model))
            host_bytes += weight_bytes(tensors, options) if options.device == "cpu" else 0
    template = model.read_chat_template()
    can_chat = tokenizer is not None and bool(template or tokenizer.pretrained.chat_template)
    route = _CHAT if can_chat else _COMPLETIONS
    if description.pooler is not None:
        route = _POOLING_ROUTES.get(description.pooler.tasks[0], "/pooling")
    return _Fetched(model.min_replicas * host_bytes, route)


def _start(plan: "ServeFile", logs: str, is_private: bool) -> None:
    from ray import serve

    from octavo.cluster.application import build_app

    [application] = plan.applications
    http = plan.http_options
    num_replicas = sum(model.min_replicas for model in application.args.models)
    logging.getLogger("ray.serve").disabled = True  # in this process, it only narrates
    with stage(f"Loading {num_replicas} replica(s)"):
        try:
            if is_private:  # its gateways listen themselves
                serve.start("Disabled")
            else:
                serve.start(plan.proxy_location, http_options=http.model_dump(exclude_none=True))
                _check_serve_address(http.host, http.port)
            serve.run(build_app(application.args.model_dump()), name=application.name)
        except RuntimeError as error:
            # Serve reports a replica's whole traceback, which ends with the reason.
            reasons = re.findall(r"^[\w.]*(?:Error|Exception): (.+)", str(error), re.MULTILINE)
            reason = reasons[-1] if reasons else error
            raise ConfigError(f"{reason} (logs are in {logs})") from None


def _announce(plan: "ServeFile", logs: str, route: str) -> None:
    config = plan.applications[0].args
    url = plan.http_options.url
    print(f"Octavo is ready at {url}\n\n{_example(config, url, route)}\n", flush=True)
    if config.grpc_port is not None:
        console.print(f"gRPC is on port {config.grpc_port}.")
    console.print(f"Logs are in {logs}. Ctrl-C stops serving.")


def _drain(plan: "ServeFile", is_private: bool) -> None:
    from octavo.cluster.local.shutdown import drain_gateways, wait_until_sent

    [application] = plan.applications
    timeout_s = application.args.drain_timeout_s
    with stage(f"Finishing the running calls, for up to {timeout_s:g} s. Ctrl-C again stops now"):
        time_left_s = drain_gateways(application.name)
        if is_private:  # a cluster's proxy outlives the application
            wait_until_sent(plan.http_options.port, time_left_s)
            ignore_signals()


def _check_serve_address(host: str, port: int) -> None:
    """A Serve that was already running keeps its own address."""
    actual_host, actual_port = ray_internals.http_address()
    if (actual_host, actual_port) != (host, port):
        raise ConfigError(
            f"Serve on this cluster already listens on {actual_host}:{actual_port}. To serve there,"
            f" pass --host {actual_host} --port {actual_port}."
        )


def _example(config: "ServeConfig", url: str, route: str) -> str:
    model = config.models[0]
    prompt = [1, 2, 3] if model.engine_config().skip_tokenizer_init else "Hello"
    fields: dict[str, dict[str, Any]] = {
        _CHAT: {"max_tokens": 32, "messages": [{"role": "user", "content": "Hello!"}]},
        _COMPLETIONS: {"max_tokens": 32, "prompt": prompt},
    }
    body = {"model": model.name, **fields.get(route, {"input": prompt})}
    command = f"curl {shlex.quote(url + route)} -H 'Content-Type: application/json'"
    if config.key:
        command += ' -H "Authorization: Bearer $OCTAVO_API_KEY"'
    return f"  {command} \\\n    -d {shlex.quote(json.dumps(body))}"
