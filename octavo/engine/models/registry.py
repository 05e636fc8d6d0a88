"""The supported architectures, and a checkpoint's description of itself."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from octavo.engine.errors import ConfigError
from octavo.engine.loading.files import ModelFiles
from octavo.engine.loading.sharding import check_divisible
from octavo.engine.models.gemma import Gemma2, Gemma3
from octavo.engine.models.gpt2 import GPT2
from octavo.engine.models.interface import Model
from octavo.engine.models.llama import Llama, Mistral, Phi3, Qwen2, Qwen3
from octavo.engine.models.neox import GPTNeoX
from octavo.engine.models.opt import OPT
from octavo.engine.models.t5 import T5

# architecture: (transformers' model type, our model)
ARCHITECTURES: dict[str, tuple[str, type[Model]]] = {
    "GPT2LMHeadModel": ("gpt2", GPT2),
    "GPTNeoXForCausalLM": ("gpt_neox", GPTNeoX),
    "Gemma2ForCausalLM": ("gemma2", Gemma2),
    "Gemma3ForCausalLM": ("gemma3_text", Gemma3),
    "LlamaForCausalLM": ("llama", Llama),
    "MistralForCausalLM": ("mistral", Mistral),
    "OPTForCausalLM": ("opt", OPT),
    "Phi3ForCausalLM": ("phi3", Phi3),
    "Qwen2ForCausalLM": ("qwen2", Qwen2),
    "Qwen3ForCausalLM": ("qwen3", Qwen3),
    "T5ForConditionalGeneration": ("t5", T5),
}
_OLD_NAMES = {
    "LLaMAForCausalLM": "LlamaForCausalLM",
    "T5WithLMHeadModel": "T5ForConditionalGeneration",
}
_UNSUPPORTED_KEYS = ("quantization_config", "num_local_experts", "num_experts")
# generation_config.json's name: ours
_SAMPLING_NAMES = {
    "max_new_tokens": "max_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
}


@dataclass(frozen=True)
class ModelDescription:
    model_class: type[Model]
    config: Any  # transformers' config, with its defaults filled in
    eos_token_ids: list[int]
    decoder_start_token_id: int | None
    sampling_defaults: dict[str, Any]

    @property
    def embedding_size(self) -> int:
        return int(getattr(self.config, "word_embed_proj_dim", self.config.hidden_size))


def describe(files: ModelFiles, num_ranks: int) -> ModelDescription:
    """Reads no weights, so a model that cannot run is refused before they are downloaded."""
    stored = files.config()
    for key in _UNSUPPORTED_KEYS:
        if stored.get(key):
            raise ConfigError(f"model {files.model!r} has {key}, which is not supported")
    if stored.get("is_causal") is False:
        raise ConfigError(f"model {files.model!r} has is_causal=false, which is not supported")
    model_type, model_class = _architecture(stored)
    try:
        config = AutoConfig.for_model(**stored | {"model_type": model_type})
    except Exception as error:  # its validators raise classes of their own
        raise ConfigError(f"the config.json of {files.model!r} is not valid: {error}") from error
    check_divisible(config, num_ranks)

    generation = files.read_json("generation_config.json") or {}
    return ModelDescription(
        model_class,
        config,
        eos_token_ids=_eos_token_ids(generation, config),
        decoder_start_token_id=_decoder_start_token_id(generation, config),
        sampling_defaults=_sampling_defaults(generation),
    )


def _architecture(stored: dict[str, Any]) -> tuple[str, type[Model]]:
    model_type = stored.get("model_type")
    names = stored.get("architectures")
    if not names:
        names = [name for name, (kind, _) in ARCHITECTURES.items() if kind == model_type]
    for name in names:
        current_name = _OLD_NAMES.get(name, name)
        if current_name in ARCHITECTURES:
            return ARCHITECTURES[current_name]
    unknown = names[0] if names else model_type
    raise ConfigError(
        f"architecture {unknown!r} is not supported; these are: {', '.join(ARCHITECTURES)}"
    )


def _eos_token_ids(generation: dict[str, Any], config: Any) -> list[int]:
    eos = _setting("eos_token_id", generation, config)
    if isinstance(eos, int):
        eos = [eos]
    return [token_id for token_id in eos or [] if 0 <= token_id < config.vocab_size]


def _decoder_start_token_id(generation: dict[str, Any], config: Any) -> int | None:
    if not config.is_encoder_decoder:
        return None
    token_id: int | None = _setting("decoder_start_token_id", generation, config)
    if token_id is None:
        token_id = _setting("pad_token_id", generation, config)
    return token_id


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    return {
        ours: generation[theirs]
        for theirs, ours in _SAMPLING_NAMES.items()
        if generation.get(theirs) is not None
    }


def _setting(name: str, generation: dict[str, Any], config: Any) -> Any:
    """generation_config.json wins over config.json."""
    value = generation.get(name)
    return getattr(config, name, None) if value is None else value
