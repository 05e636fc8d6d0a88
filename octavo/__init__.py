"""Octavo: an LLM serving cluster with its own paged-attention engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from octavo.api.async_llm import AsyncLLM
    from octavo.api.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
    from octavo.api.llm import LLM
    from octavo.api.vllm_scripts import EngineArgs, FlexibleArgumentParser, print_embeddings
    from octavo.batch.stage import map_dataset
    from octavo.calls.likelihood import Loglikelihood, Perplexity
    from octavo.calls.logprobs import Logprob
    from octavo.calls.lora import LoRARequest
    from octavo.calls.outputs import CompletionOutput, RequestOutput
    from octavo.calls.pooling_outputs import (
        ClassificationOutput,
        EmbeddingOutput,
        PoolingOutput,
        PoolingParams,
        PoolingRequestOutput,
        ScoringOutput,
    )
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
    "ClassificationOutput",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingOutput",
    "EngineArgs",
    "EngineError",
    "FlexibleArgumentParser",
    "InvalidRequestError",
    "LoRARequest",
    "Loglikelihood",
    "Logprob",
    "Perplexity",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputsParams",
    "map_dataset",
    "print_embeddings",
]

# Imported on first use, so that the command line and the gateway start without torch.
_HOMES = {
    "LLM": "api.llm",
    "AsyncLLM": "api.async_llm",
    "BeamSearchOutput": "api.beam_search",
    "BeamSearchParams": "api.beam_search",
    "BeamSearchSequence": "api.beam_search",
    "ClassificationOutput": "calls.pooling_outputs",
    "CompletionOutput": "calls.outputs",
    "ConfigError": "engine.errors",
    "EmbeddingOutput": "calls.pooling_outputs",
    "EngineArgs": "api.vllm_scripts",
    "EngineError": "engine.errors",
    "FlexibleArgumentParser": "api.vllm_scripts",
    "InvalidRequestError": "engine.errors",
    "LoRARequest": "calls.lora",
    "Loglikelihood": "calls.likelihood",
    "Logprob": "calls.logprobs",
    "Perplexity": "calls.likelihood",
    "PoolingOutput": "calls.pooling_outputs",
    "PoolingParams": "calls.pooling_outputs",
    "PoolingRequestOutput": "calls.pooling_outputs",
    "RequestOutput": "calls.outputs",
    "SamplingParams": "engine.sampling_params",
    "ScoringOutput": "calls.pooling_outputs",
    "StructuredOutputsParams": "engine.structured",
    "map_dataset": "batch.stage",
    "print_embeddings": "api.vllm_scripts",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    return getattr(import_module(f"octavo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
