"""The supported architectures. Their classes are named, so that this can be read without torch."""

import pkgutil
import re
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from octavo.engine.errors import ConfigError

if TYPE_CHECKING:
    from octavo.engine.models.interface import ModelClass


class Family(NamedTuple):
    model_type: str  # transformers' name for its config
    implementation: str  # module:class, in this package
    other_names: tuple[str, ...]  # old ones, and those of its body alone or with a second head
    has_experts: bool = False
    has_mtp: bool = False  # its checkpoints may
    is_encoder: bool = False  # it only pools


ARCHITECTURES = {
    "BertModel": Family("bert", "bert:Bert", (), is_encoder=True),
    "DistilBertModel": Family("distilbert", "bert:DistilBert", (), is_encoder=True),
    "MPNetModel": Family("mpnet", "bert:MPNet", (), is_encoder=True),
    "RobertaModel": Family("roberta", "bert:Roberta", (), is_encoder=True),
    "XLMRobertaModel": Family("xlm-roberta", "bert:Roberta", (), is_encoder=True),
    "GPT2LMHeadModel": Family("gpt2", "gpt2:GPT2", ("GPT2Model", "GPT2DoubleHeadsModel")),
    "GPTNeoXForCausalLM": Family("gpt_neox", "neox:GPTNeoX", ("GPTNeoXModel",)),
    "Gemma2ForCausalLM": Family("gemma2", "gemma:Gemma2", ("Gemma2Model",)),
    "Gemma3ForCausalLM": Family("gemma3_text", "gemma:Gemma3", ("Gemma3TextModel",)),
    "Gemma4ForCausalLM": Family(
        "gemma4_text", "gemma4:Gemma4", ("Gemma4TextModel",), has_experts=True
    ),
    "Gemma4UnifiedForCausalLM": Family(
        "gemma4_unified_text", "gemma4:Gemma4", ("Gemma4UnifiedTextModel",)
    ),
    "GptOssForCausalLM": Family("gpt_oss", "gpt_oss:GptOss", ("GptOssModel",), has_experts=True),
    "GraniteForCausalLM": Family("granite", "granite:Granite", ("GraniteModel",)),
    "GraniteMoeForCausalLM": Family(
        "granitemoe", "granite:GraniteMoe", ("GraniteMoeModel",), has_experts=True
    ),
    "LlamaForCausalLM": Family("llama", "llama:Llama", ("LlamaModel", "LLaMAForCausalLM")),
    "Ministral3ForCausalLM": Family("ministral3", "llama:Ministral3", ("Ministral3Model",)),
    "MistralForCausalLM": Family("mistral", "llama:Mistral", ("MistralModel",)),
    "MixtralForCausalLM": Family("mixtral", "moe:Mixtral", ("MixtralModel",), has_experts=True),
    "OPTForCausalLM": Family("opt", "opt:OPT", ("OPTModel",)),
    "OlmoeForCausalLM": Family("olmoe", "moe:Olmoe", ("OlmoeModel",), has_experts=True),
    "Phi3ForCausalLM": Family("phi3", "llama:Phi3", ("Phi3Model",)),
    "Qwen2ForCausalLM": Family("qwen2", "llama:Qwen2", ("Qwen2Model",)),
    "Qwen2MoeForCausalLM": Family(
        "qwen2_moe", "moe:Qwen2Moe", ("Qwen2MoeModel",), has_experts=True
    ),
    "Qwen3ForCausalLM": Family("qwen3", "llama:Qwen3", ("Qwen3Model",)),
    "Qwen3MoeForCausalLM": Family(
        "qwen3_moe", "moe:Qwen3Moe", ("Qwen3MoeModel",), has_experts=True
    ),
    "Qwen3NextForCausalLM": Family(
        "qwen3_next", "qwen3_5:Qwen3Next", ("Qwen3NextModel",), has_experts=True, has_mtp=True
    ),
    "Qwen3_5ForCausalLM": Family(
        "qwen3_5_text", "qwen3_5:Qwen35", ("Qwen3_5TextModel",), has_mtp=True
    ),
    "Qwen3_5MoeForCausalLM": Family(
        "qwen3_5_moe_text",
        "qwen3_5:Qwen35Moe",
        ("Qwen3_5MoeTextModel",),
        has_experts=True,
        has_mtp=True,
    ),
    "T5ForConditionalGeneration": Family("t5", "t5:T5", ("T5Model", "T5WithLMHeadModel")),
}
# Only their text model runs. By transformers' name for their config.
MULTIMODAL = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}


_OTHER_HEAD = re.compile(r"For(SequenceClassification|TokenClassification|MaskedLM|PreTraining)$")


def head_of(architectures: list[str] | None) -> Literal["sequence", "token"] | None:
    """What a checkpoint classifies, by the names in its config.json."""
    name = architectures[0] if architectures else ""
    if name.endswith("ForTokenClassification"):
        return "token"
    return "sequence" if name.endswith("ForSequenceClassification") else None


def multimodal_type(stored: dict[str, Any]) -> str | None:
    """`stored` is the content of config.json."""
    model_type = stored.get("model_type")
    if not isinstance(model_type, str) or model_type not in MULTIMODAL:
        return None
    names = stored.get("architectures") or [MULTIMODAL[model_type]]
    return model_type if names[0].removeprefix("FSDP") == MULTIMODAL[model_type] else None


def find_architecture(stored: dict[str, Any]) -> str:
    """`stored` is the content of config.json."""
    model_type = stored.get("model_type")
    names = stored.get("architectures")
    if not names:
        names = [name for name, family in ARCHITECTURES.items() if family.model_type == model_type]
    for name in names:
        bare_name = name.removeprefix("FSDP")  # sharding a model renames its class
        bare_name = _OTHER_HEAD.sub("Model", bare_name)
        for architecture, family in ARCHITECTURES.items():
            if bare_name in (architecture, *family.other_names):
                return architecture
    unknown = names[0] if names else model_type
    supported = ", ".join(sorted([*ARCHITECTURES, *MULTIMODAL.values()]))
    raise ConfigError(f"architecture {unknown!r} is not supported; these are: {supported}")


def model_class(architecture: str) -> "ModelClass":
    implementation = ARCHITECTURES[architecture].implementation
    found: ModelClass = pkgutil.resolve_name(f"{__package__}.{implementation}")
    return found
