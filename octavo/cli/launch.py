"""Brings up what `octavo serve` has planned, and keeps it up until it is stopped."""

import json
import logging
import os
import re
import shlex
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from octavo.cli.progress import console, stage
from octavo.cli.signals import stop_on_signals
from octavo.engine.errors import ConfigError

if TYPE_CHECKING:
    from octavo.cluster.config import ModelConfig, ServeConfig
    from octavo.cluster.serve_file import ServeFile


def launch(plan: "ServeFile", address: str | None) -> None:
    _warn_if_exposed(plan)
    stop_on_signals()
    try:
        with ExitStack() as stack:
            if address is None:
                logs, has_chat = _start_private_ray(plan, stack)
            else:
                logs, has_chat = stack.enter_context(_connected(address, plan)), False
            stop_on_signals()  # Ray has put in a handler of its own
            _run(plan, logs, has_chat)
    except KeyboardInterrupt:
        console.print("Stopped.")


def _warn_if_exposed(plan: "ServeFile") -> None:
    from octavo.cluster.machine import is_loopback

    config = plan.applications[0].args
    hosts = [plan.http_options.host, *[config.grpc_host] * bool(config.grpc_port)]
    if config.key is None and (exposed := [host for host in hosts if not is_loopback(host)]):
        console.print(
            f"warning: there is no API key, so anyone who can reach {exposed[0]} can use this"
            " server. Set OCTAVO_API_KEY or --api-key."
        )


def _start_private_ray(plan: "ServeFile", stack: ExitStack) -> tuple[str, bool]:
    """Returns the folder of the logs, and whether the first model can chat."""
    from octavo.cluster.embedded_ray import embedded_ray
    from octavo.cluster.machine import check_port, divide
    from octavo.cluster.tls import check_tls

    config = plan.applications[0].args
    check_port(plan.http_options.host, plan.http_options.port)
    check_tls("HTTP", plan.http_options.ssl_certfile, plan.http_options.ssl_keyfile)
    if config.grpc_port is not None:
        if config.grpc_port == plan.http_options.port:
            raise ConfigError(f"HTTP and gRPC cannot share port {config.grpc_port}")
        check_port(config.grpc_host, config.grpc_port, "--grpc-port")
        check_tls("gRPC", config.grpc_certfile, config.grpc_keyfile, config.grpc_client_ca)
    with stage(f"Fetching {', '.join(model.model for model in config.models)}"):
        import torch

        resources = divide(config, torch.cuda.device_count(), torch.get_num_threads())
        can_chat = [_fetch(model) for model in config.models]
    if not any(model.enable_lora_routes for model in config.models):
        os.environ["HF_HUB_OFFLINE"] = "1"  # everything is on disk by now
    with stage("Starting Ray"):
        return stack.enter_context(embedded_ray(**resources)), can_chat[0]


@contextmanager
def _connected(address: str, plan: "ServeFile") -> Iterator[str]:
    """On leaving, takes the application off the cluster, and leaves the rest as it was."""
    import ray
    from ray import serve

    with stage(f"Connecting to {address}"):
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise ConfigError(f"cannot connect to Ray at {address}: {error}") from None
    name = plan.applications[0].name
    if name in serve.status().applications:
        raise ConfigError(f"the cluster already runs {name!r}; update it with `serve deploy`")
    try:
        yield "each node's Ray folder"
    finally:
        if name in serve.status().applications:
            with stage("Draining"):
                serve.delete(name)


def _fetch(model: "ModelConfig") -> bool:
    """Download the model once for all replicas, and return whether it has a chat template."""
    from octavo.engine.models.files import ModelFiles
    from octavo.engine.models.registry import describe
    from octavo.replicas.lora import load_adapter
    from octavo.replicas.tokenizer import load_tokenizer

    for name, path in model.lora_modules.items():
        load_adapter(path, f"the adapter {name!r}")
    engine = model.engine_config()
    files = ModelFiles(engine.model, engine.revision)
    describe(files, engine.tensor_parallel_size)
    tokenizer = load_tokenizer(engine)
    if engine.load_format != "dummy":
        files.weights()
    template = model.read_chat_template()
    return tokenizer is not None and bool(template or tokenizer.pretrained.chat_template)


def _run(plan: "ServeFile", logs: str, has_chat: bool) -> None:
    from ray import serve

    from octavo.cluster.application import build_app

    [application], http = plan.applications, plan.http_options
    logging.getLogger("ray.serve").disabled = True  # in this process, it only narrates
    with stage(
        f"Loading {sum(model.min_replicas for model in application.args.models)} replica(s)"
    ):
        try:
            serve.start(plan.proxy_location, http_options=http.model_dump(exclude_none=True))
            _check_listener(http.host, http.port)
            serve.run(build_app(application.args.model_dump()), name=application.name)
        except RuntimeError as error:
            # Serve reports a replica's whole traceback, which ends with the reason.
            reasons = re.findall(r"^[\w.]*(?:Error|Exception): (.+)", str(error), re.MULTILINE)
            raise ConfigError(f"{reasons[-1] if reasons else error} (logs are in {logs})") from None
    example = _example(application.args, http.url, has_chat)
    print(f"Octavo is ready at {http.url}\n\n{example}\n", flush=True)
    if application.args.grpc_port is not None:
        console.print(f"gRPC is on port {application.args.grpc_port}.")
    console.print(f"Logs are in {logs}. Ctrl-C stops serving.")
    while True:
        signal.pause()


def _check_listener(host: str, port: int) -> None:
    """A Serve that was already running keeps its own address."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    actual = client.http_config
    if (actual.host, actual.port) != (host, port):
        raise ConfigError(
            f"Serve on this cluster already listens on {actual.host}:{actual.port}. To serve there,"
            f" pass --host {actual.host} --port {actual.port}."
        )


def _example(config: "ServeConfig", url: str, has_chat: bool) -> str:
    model = config.models[0]
    body: dict[str, Any] = {"model": model.name, "max_tokens": 32}
    if has_chat:
        body["messages"] = [{"role": "user", "content": "Hello!"}]
    else:
        body["prompt"] = [1, 2, 3] if model.engine_config().skip_tokenizer_init else "Hello"
    route = f"{url}/v1/{'chat/' * has_chat}completions"
    command = f"curl {shlex.quote(route)} -H 'Content-Type: application/json'"
    command += ' -H "Authorization: Bearer $OCTAVO_API_KEY"' * bool(config.key)
    return f"  {command} \\\n    -d {shlex.quote(json.dumps(body))}"
