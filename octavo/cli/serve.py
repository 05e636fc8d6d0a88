"""`octavo serve`."""

import json
import logging
import os
import re
import shlex
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from octavo.cli.options import MODEL_HELP, given_flags, with_engine_flags
from octavo.cli.progress import console, stage
from octavo.cli.signals import stop_on_signals
from octavo.engine.errors import ConfigError

if TYPE_CHECKING:
    from octavo.cluster.config import ModelConfig, ServeConfig
    from octavo.cluster.serve_file import ServeFile

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _grpc(help: str) -> Any:
    return Option(help=help, rich_help_panel="gRPC")


@with_engine_flags
def serve(
    context: typer.Context,
    model: Annotated[str, Argument(help=MODEL_HELP)] = DEFAULT_MODEL,
    replicas: Annotated[int, Option(min=1, help="Each has its GPUs, or a share of the cores.")] = 1,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The HTTP port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="OCTAVO_API_KEY", help="Clients must send it as a bearer token.")
    ] = None,
    ssl_certfile: Annotated[
        str | None, Option(help="The server's certificates, for HTTPS.")
    ] = None,
    ssl_keyfile: Annotated[str | None, Option(help="Their private key.")] = None,
    chat_template: Annotated[
        str | None, Option(help="Jinja, or a file with it, instead of the model's template.")
    ] = None,
    grpc_port: Annotated[
        int | None, _grpc("Also serve TensorRT-LLM's protocol, on this port.")
    ] = None,
    grpc_certfile: Annotated[str | None, _grpc("The server's certificates, for TLS.")] = None,
    grpc_keyfile: Annotated[str | None, _grpc("Their private key.")] = None,
    grpc_client_ca: Annotated[str | None, _grpc("Admit only clients that it has signed.")] = None,
    grpc_compression: Annotated[str | None, _grpc("Of responses: gzip or deflate.")] = None,
    lora_modules: Annotated[
        list[str] | None, Option(help="NAME=PATH of an adapter to serve. May be repeated.")
    ] = None,
    enable_lora_routes: Annotated[
        bool, Option(help="Let clients load adapters from this machine's folders or the hub.")
    ] = False,
    served_model_name: Annotated[
        str | None, Option(help="The name clients use. Default: MODEL.")
    ] = None,
    routing: Annotated[str, Option(help="prefix, least_loaded or round_robin.")] = "prefix",
    config: Annotated[Path | None, Option(help="A Serve YAML file. Flags override it.")] = None,
    address: Annotated[
        str | None, Option(help="A running Ray cluster, such as auto, instead of a private one.")
    ] = None,
    **engine: Any,
) -> None:
    """Serve models over OpenAI's API, on a private Ray on this machine or on your cluster."""
    plan = _plan(config, given_flags(context))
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


def _plan(path: Path | None, flags: dict[str, Any]) -> "ServeFile":
    """The file, or one that serves the default model, with the flags that were given laid over."""
    from octavo.cluster.config import ENGINE_KEYS, ModelConfig, ServeConfig
    from octavo.cluster.serve_file import IMPORT_PATH, HttpOptions, ServeFile, read_serve_file

    default = {"applications": [{"import_path": IMPORT_PATH, "args": {"model": DEFAULT_MODEL}}]}
    plan = read_serve_file(path) if path else ServeFile.parse(default)
    listener = {name: flags[name] for name in flags.keys() & HttpOptions.model_fields}
    plan.http_options = HttpOptions.parse(plan.http_options.model_dump() | listener)

    models = plan.applications[0].args.models
    own = {name: flags[name] for name in flags.keys() & ModelConfig.model_fields}
    engine = {name: flags[name] for name in flags.keys() & ENGINE_KEYS}
    if len(models) > 1 and (naming := own.keys() & {"model", "served_model_name", "lora_modules"}):
        raise ConfigError(f"{min(naming)} cannot be given: {path} has several models")
    if "replicas" in own:
        own["autoscaling"] = None
    if "lora_modules" in own:
        own["lora_modules"] = dict(map(_name_and_path, own["lora_modules"]))
    shared = {name: flags[name] for name in flags.keys() & ServeConfig.model_fields}
    if "host" in flags:
        shared["grpc_host"] = flags["host"]
    changed = [
        ModelConfig.parse(model.model_dump() | own | {"engine": model.engine | engine})
        for model in models
    ]
    [application] = plan.applications
    application.args = ServeConfig.parse(
        application.args.model_dump() | shared | {"models": changed}
    )
    return plan


def _name_and_path(flag: str) -> tuple[str, str]:
    name, _, path = flag.partition("=")
    if not name or not path:
        raise ConfigError(f"--lora-modules takes NAME=PATH, got {flag!r}")
    return name, path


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
