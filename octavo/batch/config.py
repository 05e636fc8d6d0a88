"""The options of a batch job, from flags or from a YAML file."""

from dataclasses import fields
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from octavo.batch.settings import SETTINGS, sampling_params
from octavo.cluster.config.options import ENGINE_KEYS, Section, check_keys, engine_config
from octavo.engine.config import EngineConfig

# The engine options that change results. The others may differ when a job is resumed.
_DECISIVE = (
    "tokenizer",
    "skip_tokenizer_init",
    "load_format",
    "dtype",
    "max_model_len",
    "seed",
    "generation_config",
)


class StageConfig(Section):
    """What is done to each row, and by which engines."""

    model: str
    served_model_name: str | None = None
    task: Literal["generate", "score"] = "generate"
    column: str | None = None
    chat: bool = False
    replicas: int | None = Field(default=None, ge=1)
    cpus_per_replica: int | None = Field(default=None, ge=1)
    sampling: dict[str, Any] = Field(default_factory=dict)
    engine: dict[str, Any] = Field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    def engine_config(self) -> EngineConfig:
        return engine_config(self.model, self.engine)

    @classmethod
    def _prepare(cls, content: dict[Any, Any]) -> dict[Any, Any]:
        for section, keys in {"engine": ENGINE_KEYS, "sampling": SETTINGS}.items():
            for key in content.keys() & keys:
                raise ValueError(f"option {key!r} belongs under {section!r}")
        return content

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        self.engine_config()
        check_keys(self.sampling, SETTINGS)
        params = sampling_params(self.sampling)
        self.sampling = {name: getattr(params, name) for name in self.sampling}
        if self.task == "score" and self.sampling:
            raise ValueError(f"{min(self.sampling)} is for generating, but the task is score")
        return self


class BatchConfig(StageConfig):
    version: Literal[1] = 1  # of this format
    input: str
    output: str
    format: Literal["jsonl", "parquet"] | None = None
    encoding: str | None = None
    overwrite: bool = False

    def decisive_settings(self) -> dict[str, Any]:
        """Those that shape the output. Defaults are left out, so that options can be added."""
        own = {"served_model_name", "task", "column", "chat", "encoding"}
        engine = self.engine_config()
        changed = {
            option.name: getattr(engine, option.name)
            for option in fields(engine)
            if option.name in _DECISIVE and getattr(engine, option.name) != option.default
        }
        sampling = {f"sampling.{name}": value for name, value in self.sampling.items()}
        return self.model_dump(include=own, exclude_defaults=True) | changed | sampling
