"""The `args` of an Octavo application in a Serve YAML file. `octavo serve` builds the same."""

import os
import re
from collections.abc import Collection
from copy import deepcopy
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from octavo.cluster.routing.policy import Strategy
from octavo.engine.config import EngineConfig, unknown_option_message
from octavo.engine.errors import ConfigError, InvalidRequestError
from octavo.engine.sampling_params import LogprobsMode
from octavo.engine.vllm_options import without_vllm_options
from octavo.text.chat import read_template

ENGINE_KEYS = [option.name for option in fields(EngineConfig) if option.name != "model"]

FilePath = Annotated[str, AfterValidator(os.path.expanduser)]
Version = Annotated[Literal[1], BeforeValidator(lambda given: 1 if given == "1" else given)]


def _origin(given: str) -> str:
    """A CORS origin, spelled as a browser sends it. Any other spelling would never match."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s,]+", origin):
        raise ValueError(f"{given!r} is neither * nor an origin such as https://example.com")
    return origin


class Section(BaseModel, allow_inf_nan=False):
    """A mapping in a configuration file. Unknown keys are errors, and null means the default."""

    @classmethod
    def parse(cls, content: Any) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise ConfigError(_explain(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        content = {key: value for key, value in content.items() if value is not None}
        content = cls._prepare(content)
        check_keys(content, cls.model_fields)
        return content

    @classmethod
    def _prepare(cls, content: dict[Any, Any]) -> dict[Any, Any]:
        """A subclass's chance to move keys, or to say where misplaced ones belong."""
        return content


class Autoscaling(Section):
    min_replicas: int = Field(default=0, ge=0)
    max_replicas: int = Field(ge=1)
    target_queued_tokens: int = Field(default=8192, ge=1)
    target_kv_usage: float = Field(default=0.7, gt=0, le=1)
    upscale_delay_s: float = Field(default=10, ge=0)
    downscale_delay_s: float = Field(default=300, ge=0)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas must be at most max_replicas")
        return self


class ModelConfig(Section):
    model: str
    served_model_name: str | None = None
    replicas: int | None = Field(default=None, ge=1)
    autoscaling: Autoscaling | None = None
    cpus_per_replica: int | None = Field(default=None, ge=1)
    nodes_per_replica: int | None = Field(default=None, ge=1)
    routing: Strategy = "prefix"
    max_queued_requests: int = Field(default=4096, ge=0)
    max_failovers: int = Field(default=2, ge=0)
    replica_wait_s: float = Field(default=300, gt=0)
    silence_timeout_s: float = Field(default=10, ge=2)
    drain_timeout_s: float = Field(default=600, ge=0)
    max_surge_percent: int = Field(default=0, ge=0, le=100)
    max_output_bytes: int = Field(default=2**30, ge=1)
    chat_template: str | None = None
    lora_modules: dict[str, str] = {}
    enable_lora_routes: bool = False
    enable_rl: bool = False
    logprobs_mode: LogprobsMode = "raw_logprobs"
    engine: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def min_replicas(self) -> int:
        if self.autoscaling:
            return self.autoscaling.min_replicas
        return self.replicas or 1

    @property
    def max_replicas(self) -> int:
        if self.autoscaling:
            return self.autoscaling.max_replicas
        return self.replicas or 1

    @property
    def loads_adapters(self) -> bool:
        """Whether clients may load and unload them."""
        return self.enable_lora_routes or self.enable_rl

    def engine_config(self) -> EngineConfig:
        return engine_config(self.model, self.engine)

    def check_may_span(self, num_nodes: int) -> None:
        """An update's files are brought only to the node of a replica's first rank."""
        if self.enable_rl and num_nodes > 1:
            raise ConfigError(
                f"enable_rl is not supported for a replica on {num_nodes} nodes. Its ranks must fit"
                " on one; if that node is still to come, set nodes_per_replica to 1"
            )

    def make_paths_absolute(self) -> None:
        """A cluster's processes have another working directory and home. The name is kept."""
        self.served_model_name = self.name
        self.model = _absolute(self.model)
        self.lora_modules = {name: _absolute(path) for name, path in self.lora_modules.items()}
        if self.chat_template:
            self.chat_template = _absolute(self.chat_template)
        self.engine = with_absolute_paths(self.engine)

    def read_chat_template(self) -> str | None:
        """The option is either Jinja source, or the path of a file with it."""
        try:
            return None if self.chat_template is None else read_template(self.chat_template)
        except InvalidRequestError as error:
            raise ConfigError(str(error)) from None

    @classmethod
    def _prepare(cls, content: dict[Any, Any]) -> dict[Any, Any]:
        refuse_misplaced(content, ENGINE_KEYS, "under 'engine'")
        refuse_misplaced(content, Autoscaling.model_fields, "under 'autoscaling'")
        return content

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.replicas and self.autoscaling:
            raise ValueError("give replicas or autoscaling, not both")
        engine = self.engine_config()  # this also validates it
        if (self.lora_modules or self.enable_lora_routes) and not engine.enable_lora:
            raise ValueError("lora_modules and enable_lora_routes need the engine's enable_lora")
        check_nodes_per_replica(self.nodes_per_replica, engine)
        self.check_may_span(self.nodes_per_replica or 1)
        return self


class ServeConfig(Section):
    version: Version = 1  # of this format
    models: list[ModelConfig] = Field(min_length=1)
    gateways: int = Field(default=1, ge=1)
    gateways_on_head: bool = True
    api_key: str | None = Field(default=None, repr=False)
    max_body_bytes: int = Field(default=2**26, ge=1)
    allowed_origins: list[Annotated[str, AfterValidator(_origin)]] = []
    grpc_port: int | None = Field(default=None, ge=1, le=65535)
    grpc_host: str = "127.0.0.1"
    grpc_certfile: FilePath | None = None
    grpc_keyfile: FilePath | None = None
    grpc_client_ca: FilePath | None = None
    grpc_compression: Literal["gzip", "deflate"] | None = None

    @property
    def drain_timeout_s(self) -> float:
        """A gateway serves every model, so it waits as long as any of them."""
        return max(model.drain_timeout_s for model in self.models)

    @property
    def enable_rl(self) -> bool:
        return any(model.enable_rl for model in self.models)

    @property
    def key(self) -> str | None:
        """The API key, from this configuration or else from the environment."""
        key = os.environ.get("OCTAVO_API_KEY") if self.api_key is None else self.api_key
        if key is None:
            return None
        key = key.strip()
        if not re.fullmatch(r"[!-~]+", key):
            raise ConfigError("the API key must be printable ASCII without spaces, and not empty")
        return key

    @classmethod
    def _prepare(cls, content: dict[Any, Any]) -> dict[Any, Any]:
        """The keys of a single model may stand at the top level, instead of in `models`."""
        own = {key: value for key, value in content.items() if key in cls.model_fields}
        others = {key: value for key, value in content.items() if key not in own}
        if "models" in content:
            refuse_misplaced(others, ModelConfig.model_fields, "in an entry of 'models'")
            return content
        ModelConfig._prepare(others)
        # Checked here, so that a misspelled key is compared with the names of both levels.
        check_keys(others, [*ModelConfig.model_fields, *cls.model_fields])
        return own | {"models": [ModelConfig.parse(others)]}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = []
        for model in self.models:
            names += [model.name, *model.lora_modules]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two models are called {name!r}; set served_model_name")
        return self

    @model_validator(mode="after")
    def _check_grpc(self) -> Self:
        wants_tls = bool(self.grpc_certfile or self.grpc_keyfile or self.grpc_client_ca)
        if wants_tls and not (self.grpc_certfile and self.grpc_keyfile):
            raise ValueError("TLS needs both grpc_certfile and grpc_keyfile")
        if self.grpc_port is None and (wants_tls or self.grpc_compression):
            raise ValueError("the other grpc options need grpc_port")
        return self


def engine_config(model: str, options: dict[str, Any]) -> EngineConfig:
    """From the `engine` key of a file."""
    try:
        options = without_vllm_options(options)
        check_keys(options, ENGINE_KEYS)
        return TypeAdapter(EngineConfig).validate_python({"model": model, **options})
    except ValidationError as error:
        raise ConfigError(f"engine: {_explain(error)}") from None
    except ValueError as error:
        raise ConfigError(f"engine: {error}") from None


def check_nodes_per_replica(num_nodes: int | None, engine: EngineConfig) -> None:
    size = engine.tensor_parallel_size
    if num_nodes is not None and size % num_nodes:
        raise ValueError(
            f"nodes_per_replica is {num_nodes}, which does not divide tensor_parallel_size ({size})"
        )


def with_absolute_paths(engine: dict[str, Any]) -> dict[str, Any]:
    """The `engine` key of a file, for processes that have another working directory and home."""
    engine = deepcopy(engine)
    for options, key in [(engine, "tokenizer"), (engine.get("speculative_config") or {}, "model")]:
        if options.get(key):
            options[key] = _absolute(options[key])
    return engine


def check_keys(content: dict[Any, Any], known: Collection[str]) -> None:
    for key in content:
        if key not in known:
            raise ValueError(unknown_option_message(str(key), known))


def refuse_misplaced(content: dict[Any, Any], keys: Collection[str], where: str) -> None:
    """`keys` are valid options, but of another section."""
    for key in content:
        if key in keys:
            raise ValueError(f"option {key!r} belongs {where}")


def _absolute(location: str) -> str:
    """A location that does not exist here is kept: it is a hub name, or a path on the nodes."""
    path = os.path.expanduser(location)
    return os.path.abspath(path) if os.path.exists(path) else location


def _explain(error: ValidationError) -> str:
    messages = []
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "model_type":
            message = "must be a mapping of keys to values"
        where = ".".join(map(str, problem["loc"]))
        messages.append(f"{where}: {message}" if where else message)
    return "; ".join(messages)
