"""The option `speculative_config`, in vLLM's words."""

import os
from dataclasses import dataclass, fields
from typing import Any, Self

from octavo.engine.errors import ConfigError

_METHODS = {
    "draft_model": "draft_model",
    "mtp": "mtp",
    "ngram": "ngram",
    "qwen3_5_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
}
_NEUTRAL_KEYS = ("draft_tensor_parallel_size", "prompt_lookup_max", "prompt_lookup_min")
MOST_SPECULATIVE_TOKENS = 32


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str = "draft_model"
    num_speculative_tokens: int = 3
    # Of a draft model.
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None

    @classmethod
    def parse(cls, given: Any) -> Self:
        known = [each.name for each in fields(cls)]
        if not isinstance(given, dict):
            raise ConfigError(f"speculative_config must be a mapping with {', '.join(known)}")
        values = {key: value for key, value in given.items() if value is not None}
        unknown = [key for key in values if key not in (*known, *_NEUTRAL_KEYS)]
        if unknown:
            raise ConfigError(
                f"speculative_config has {unknown[0]!r}, which is not supported; these are:"
                f" {', '.join(known)}"
            )

        method = values.get("method", cls.method)
        if not isinstance(method, str) or method not in _METHODS:
            raise ConfigError(
                f"speculative_config has the method {method!r}, which is not supported; these are:"
                " draft_model, mtp, ngram"
            )
        values["method"] = _METHODS[method]
        if isinstance(values.get("model"), os.PathLike):
            values["model"] = os.fspath(values["model"])
        return cls(**{key: values[key] for key in known if key in values})

    def __post_init__(self) -> None:
        count = self.num_speculative_tokens
        if type(count) is not int or not 1 <= count <= MOST_SPECULATIVE_TOKENS:
            raise ConfigError(
                f"num_speculative_tokens must be an integer from 1 to {MOST_SPECULATIVE_TOKENS},"
                f" got {count!r}"
            )
        if self.method == "draft_model" and not self.model:
            raise ConfigError("speculative_config needs a model, or the method mtp or ngram")
        for name in ("model", "revision", "quantization"):
            value = getattr(self, name)
            if value is not None and self.method != "draft_model":
                raise ConfigError(f"speculative_config has a {name}, but the method {self.method}")
            if not isinstance(value, str | None):
                raise ConfigError(f"the {name} of speculative_config must be text, got {value!r}")
