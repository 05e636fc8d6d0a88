"""The subset of Ray Serve's YAML file that `octavo serve --config` supports."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from octavo.cluster.config.options import FilePath, ModelConfig, Section, ServeConfig
from octavo.cluster.config.yaml_file import read_yaml
from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError

IMPORT_PATH = "octavo.cluster.application:build_app"


class _ServeSection(Section):
    @classmethod
    def _prepare(cls, content: dict[Any, Any]) -> dict[Any, Any]:
        for key in content:
            if key not in cls.model_fields and _is_ray_serve_option(key):
                raise ValueError(
                    f"`octavo serve` does not support {key!r} here; use `serve deploy`"
                )
        return content


def _is_ray_serve_option(key: str) -> bool:
    # Only on the way to an error: once Ray is imported, it can no longer be kept on loopback.
    from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

    schemas = HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema
    return any(key in schema.model_fields for schema in schemas)


class HttpOptions(_ServeSection):
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=1, le=65535)
    ssl_certfile: FilePath | None = None
    ssl_keyfile: FilePath | None = None

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if bool(self.ssl_certfile) != bool(self.ssl_keyfile):
            raise ValueError("TLS needs both ssl_certfile and ssl_keyfile")
        return self

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.ssl_certfile else 'http'}://{host}:{self.port}"


class Application(_ServeSection):
    name: str = "octavo"
    route_prefix: Literal["/"] = "/"
    import_path: Literal["octavo.cluster.application:build_app"]
    args: ServeConfig


class ServeFile(_ServeSection):
    proxy_location: Literal["HeadOnly", "EveryNode"] = "HeadOnly"
    http_options: HttpOptions = Field(default_factory=HttpOptions)
    applications: list[Application] = Field(min_length=1, max_length=1)


_SECTIONS = (ServeFile, HttpOptions, Application, ServeConfig, ModelConfig, EngineConfig)


def read_serve_file(path: Path) -> ServeFile:
    content = read_yaml(path, *_SECTIONS)
    try:
        return ServeFile.parse(content)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
