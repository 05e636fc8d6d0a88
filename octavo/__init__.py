"""Octavo: an LLM serving cluster with its own paged-attention engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from octavo.api.async_llm import AsyncLLM
    from octavo.api.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
    from octavo.api.llm import LLM
    from octavo.batch.stage import map_dataset
    from octavo.calls.likelihood import Loglikelihood, Perplexity
    from octavo.calls.logprobs import Logprob
    from octavo.calls.lora import LoRARequest
    from octavo.calls.outputs import CompletionOutput, RequestOutput
    from octavo.engine.errors import ConfigError, EngineError, InvalidRequestError
    from octavo.engine.sampling_params import SamplingParams
    from octavo.engine.structured import StructuredOutputsParams

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "ConfigError",
    "EngineError",
    "InvalidRequestError",
    "LoRARequest",
    "Loglikelihood",
    "Logprob",
    "Perplexity",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "map_dataset",
]

# Imported on first use, so that the command line and the gateway start without torch.
_HOMES = {
    "LLM": "api.llm",
    "AsyncLLM": "api.async_llm",
    "BeamSearchOutput": "api.beam_search",
    "BeamSearchParams": "api.beam_search",
    "BeamSearchSequence": "api.beam_search",
    "CompletionOutput": "calls.outputs",
    "ConfigError": "engine.errors",
    "EngineError": "engine.errors",
    "InvalidRequestError": "engine.errors",
    "LoRARequest": "calls.lora",
    "Loglikelihood": "calls.likelihood",
    "Logprob": "calls.logprobs",
    "Perplexity": "calls.likelihood",
    "RequestOutput": "calls.outputs",
    "SamplingParams": "engine.sampling_params",
    "StructuredOutputsParams": "engine.structured",
    "map_dataset": "batch.stage",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    return getattr(import_module(f"octavo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
