"""Octavo: an LLM serving cluster with its own paged-attention engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from octavo.cluster.batch.stage import map_dataset
    from octavo.engine.errors import ConfigError, EngineError, InvalidRequestError
    from octavo.engine.sampling_params import SamplingParams
    from octavo.engine.structured import StructuredOutputsParams
    from octavo.replicas.async_llm import AsyncLLM
    from octavo.replicas.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
    from octavo.replicas.likelihood import Loglikelihood, Perplexity
    from octavo.replicas.llm import LLM
    from octavo.replicas.logprobs import Logprob
    from octavo.replicas.lora import LoRARequest
    from octavo.replicas.outputs import CompletionOutput, RequestOutput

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
    "LLM": "replicas.llm",
    "AsyncLLM": "replicas.async_llm",
    "BeamSearchOutput": "replicas.beam_search",
    "BeamSearchParams": "replicas.beam_search",
    "BeamSearchSequence": "replicas.beam_search",
    "CompletionOutput": "replicas.outputs",
    "ConfigError": "engine.errors",
    "EngineError": "engine.errors",
    "InvalidRequestError": "engine.errors",
    "LoRARequest": "replicas.lora",
    "Loglikelihood": "replicas.likelihood",
    "Logprob": "replicas.logprobs",
    "Perplexity": "replicas.likelihood",
    "RequestOutput": "replicas.outputs",
    "SamplingParams": "engine.sampling_params",
    "StructuredOutputsParams": "engine.structured",
    "map_dataset": "cluster.batch.stage",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    return getattr(import_module(f"octavo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
