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
_SAMPLING = {"max_new_tokens": "max_tokens"} | {
    name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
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
    for key in filter(stored.get, ("quantization_config", "num_local_experts", "num_experts")):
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

    def first_set(*names: str) -> Any:
        values = (
            value for name in names for value in (generation.get(name), getattr(config, name, None))
        )
        return next((value for value in values if value is not None), None)

    eos = first_set("eos_token_id")
    eos_token_ids = [eos] if isinstance(eos, int) else eos or []
    start = (
        first_set("decoder_start_token_id", "pad_token_id") if config.is_encoder_decoder else None
    )
    defaults = {
        ours: generation[theirs]
        for theirs, ours in _SAMPLING.items()
        if generation.get(theirs) is not None
    }
    known_eos = [i for i in eos_token_ids if 0 <= i < config.vocab_size]
    return ModelDescription(model_class, config, known_eos, start, defaults)


def _architecture(stored: dict[str, Any]) -> tuple[str, type[Model]]:
    names = stored.get("architectures") or [
        name for name, (kind, _) in ARCHITECTURES.items() if kind == stored.get("model_type")
    ]
    for name in names:
        if found := ARCHITECTURES.get(_OLD_NAMES.get(name, name)):
            return found
    raise ConfigError(
        f"architecture {names[0] if names else stored.get('model_type')!r} is not supported;"
        f" these are: {', '.join(ARCHITECTURES)}"
    )
