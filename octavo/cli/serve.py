"""`octavo serve`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from octavo.cli.launch import launch
from octavo.cli.options import MODEL_HELP, flags_among, given_flags, with_engine_flags
from octavo.engine.errors import ConfigError

if TYPE_CHECKING:
    from octavo.cluster.config.options import ModelConfig
    from octavo.cluster.config.serve_file import ServeFile

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FLAGS_FOR_ONE_MODEL = ("lora_modules", "model", "served_model_name")


def _grpc(help: str) -> Any:
    return Option(help=help, rich_help_panel="gRPC")


@with_engine_flags
def serve(
    context: typer.Context,
    model: Annotated[str, Argument(help=MODEL_HELP)] = DEFAULT_MODEL,
    replicas: Annotated[int, Option(min=1, help="Each has its GPUs, or a share of the cores.")] = 1,
    nodes_per_replica: Annotated[
        int | None, Option(min=1, help="That a replica's ranks span. Default: the fewest that fit.")
    ] = None,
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
    allowed_origins: Annotated[
        list[str] | None,
        Option(help="An origin whose web pages may call the server, or *. May be repeated."),
    ] = None,
    drain_timeout_s: Annotated[
        float, Option(help="How long running calls may take to finish after SIGTERM or Ctrl-C.")
    ] = 600,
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
    enable_rl: Annotated[
        bool, Option(help="Let clients replace the weights, load adapters, pause and sleep.")
    ] = False,
    logprobs_mode: Annotated[
        str, Option(help="For HTTP requests that name none: raw_logprobs or processed_logprobs.")
    ] = "raw_logprobs",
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
    launch(_plan(config, given_flags(context)), address)


def _plan(path: Path | None, flags: dict[str, Any]) -> "ServeFile":
    """The file, or one that serves the default model, with the flags that were given laid over."""
    from octavo.cluster.config.options import ServeConfig
    from octavo.cluster.config.serve_file import (
        IMPORT_PATH,
        HttpOptions,
        ServeFile,
        read_serve_file,
    )

    default = {"applications": [{"import_path": IMPORT_PATH, "args": {"model": DEFAULT_MODEL}}]}
    plan = read_serve_file(path) if path else ServeFile.parse(default)
    http_flags = flags_among(flags, HttpOptions.model_fields)
    plan.http_options = HttpOptions.parse(plan.http_options.model_dump() | http_flags)

    [application] = plan.applications
    models = application.args.models
    for name in _FLAGS_FOR_ONE_MODEL:
        if name in flags and len(models) > 1:
            raise ConfigError(f"{name} cannot be given: {path} has several models")
    overrides = flags_among(flags, ServeConfig.model_fields)
    if "allowed_origins" in flags:
        overrides["allowed_origins"] = _origins(flags["allowed_origins"])
    if "host" in flags:
        overrides["grpc_host"] = flags["host"]
    overrides["models"] = [_with_flags(model, flags) for model in models]
    application.args = ServeConfig.parse(application.args.model_dump() | overrides)
    return plan


def _with_flags(model: "ModelConfig", flags: dict[str, Any]) -> "ModelConfig":
    from octavo.cluster.config.options import ENGINE_KEYS, ModelConfig

    overrides = flags_among(flags, ModelConfig.model_fields)
    if "replicas" in flags:
        overrides["autoscaling"] = None
    if "lora_modules" in flags:
        overrides["lora_modules"] = dict(map(_name_and_path, flags["lora_modules"]))
    overrides["engine"] = model.engine | flags_among(flags, ENGINE_KEYS)
    return ModelConfig.parse(model.model_dump() | overrides)


def _origins(values: list[str]) -> list[Any]:
    """Each value is one origin, or a JSON list of them as vLLM takes it."""
    origins: list[Any] = []
    for value in values:
        try:
            origins += json.loads(value) if value.startswith("[") else [value]
        except ValueError as error:
            raise ConfigError(f"--allowed-origins is not a JSON list: {error}") from None
    return origins


def _name_and_path(flag: str) -> tuple[str, str]:
    name, _, path = flag.partition("=")
    if not name or not path:
        raise ConfigError(f"--lora-modules takes NAME=PATH, got {flag!r}")
    return name, path
