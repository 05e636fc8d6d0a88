"""The options of a batch job, from flags or from a YAML file."""

from dataclasses import fields
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from octavo.batch.columns import ID_COLUMNS, PROMPT_COLUMNS
from octavo.batch.settings import POOLING_SETTINGS, SETTINGS, pooling_params, sampling_params
from octavo.calls.pooling_outputs import PoolingParams
from octavo.cluster.config.options import (
    ENGINE_KEYS,
    Section,
    Version,
    check_keys,
    check_nodes_per_replica,
    engine_config,
    refuse_misplaced,
)
from octavo.engine.config import EngineConfig
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.structured import StructuredOutputsParams
from octavo.records.record import column_key

POOLING_TASKS = ("embed", "classify", "rerank")
# These options change results. The others may differ when a job is resumed.
_JOB_OPTIONS_IN_IDENTITY = {
    "served_model_name",
    "task",
    "column",
    "data_columns",
    "chat",
    "encoding",
    "pooling",
}
_ENGINE_OPTIONS_IN_IDENTITY = (
    "tokenizer",
    "skip_tokenizer_init",
    "load_format",
    "dtype",
    "max_model_len",
    "seed",
    "generation_config",
    "quantization",
    "kv_cache_dtype",
    "reasoning_parser",
    "tool_call_parser",
    "pooler_config",
)


class StageConfig(Section):
    """What is done to each row, and by which engines."""

    model: str
    served_model_name: str | None = None
    task: Literal["generate", "score", "embed", "classify", "rerank"] = "generate"
    column: str | None = None
    data_columns: list[str] = Field(default_factory=list)
    chat: bool = False
    replicas: int | None = Field(default=None, ge=1)
    cpus_per_replica: int | None = Field(default=None, ge=1)
    nodes_per_replica: int | None = Field(default=None, ge=1)
    sampling: dict[str, Any] = Field(default_factory=dict)
    pooling: dict[str, Any] = Field(default_factory=dict)
    engine: dict[str, Any] = Field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    def engine_config(self) -> EngineConfig:
        return engine_config(self.model, self.engine)

    @classmethod
    def _prepare(cls, content: dict[Any, Any]) -> dict[Any, Any]:
        refuse_misplaced(content, ENGINE_KEYS, "under 'engine'")
        if content.get("task") in POOLING_TASKS:
            refuse_misplaced(content, POOLING_SETTINGS, "under 'pooling'")
        refuse_misplaced(content, SETTINGS, "under 'sampling'")
        return content

    @field_validator("data_columns", mode="before")
    @classmethod
    def _as_column_keys(cls, given: Any) -> Any:
        """Each entry may list several. Sorted, since they are part of the job's identity."""
        entries = given if isinstance(given, list | tuple) else [given]
        keys = {column_key(name) for entry in entries for name in str(entry).split(",")}
        always_read = keys.intersection(ID_COLUMNS + PROMPT_COLUMNS)
        if always_read:
            raise ValueError(f"{min(always_read)} is no setting, and is always read")
        return sorted(keys)

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        engine = self.engine_config()  # this also validates it
        check_nodes_per_replica(self.nodes_per_replica, engine)
        check_keys(self.sampling, SETTINGS)
        # Converted values replace the given ones, so that "0.5" and 0.5 are the same job.
        params = sampling_params(self.sampling)
        self.sampling = {name: getattr(params, name) for name in self.sampling}
        if self.task != "generate" and self.sampling:
            raise ValueError(f"{min(self.sampling)} is for generating, but the task is {self.task}")

        check_keys(self.pooling, POOLING_SETTINGS)
        pooling = pooling_params(self.pooling)
        self.pooling = {name: getattr(pooling, name) for name in self.pooling}
        if self.task not in POOLING_TASKS and self.pooling:
            raise ValueError(f"{min(self.pooling)} is for pooling, but the task is {self.task}")
        return self


class BatchConfig(StageConfig):
    version: Version = 1  # of this format
    input: str
    output: str
    format: Literal["jsonl", "parquet"] | None = None
    encoding: str | None = None
    overwrite: bool = False

    def identity_settings(self) -> dict[str, Any]:
        """Those that shape the output, as a checkpoint stores them.

        Defaults are left out, so that a release with a new option still resumes older jobs.
        """
        settings = self.model_dump(include=_JOB_OPTIONS_IN_IDENTITY, exclude_defaults=True)
        engine = self.engine_config()
        for option in fields(engine):
            value = getattr(engine, option.name)
            if option.name in _ENGINE_OPTIONS_IN_IDENTITY and value != option.default:
                settings[option.name] = value
        for name, value in self.sampling.items():
            settings[f"sampling.{name}"] = value
        return settings


YAML_SECTIONS = (BatchConfig, EngineConfig, SamplingParams, PoolingParams, StructuredOutputsParams)
