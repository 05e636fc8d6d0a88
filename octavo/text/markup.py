"""How a model marks its reasoning and its tool calls: as its files show, or as options say."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError
from octavo.text.parsers import harmony
from octavo.text.parsers.hermes import HERMES
from octavo.text.parsers.mistral import MISTRAL
from octavo.text.parsers.qwen_xml import QWEN_XML
from octavo.text.parsers.templated import GEMMA4_CALLS, templated_format
from octavo.text.parsers.tool_calls import CallFormat


class Tags(NamedTuple):
    opener: str
    closer: str


THINK = Tags("<think>", "</think>")
HARMONY = Tags(f"{harmony.CHANNEL}analysis{harmony.MESSAGE}", f"<|end|>{harmony.START}assistant")
_MISTRAL_THINK = Tags("[THINK]", "[/THINK]")
_GEMMA4_THOUGHT = Tags("<|channel>thought", "<channel|>")
_GEMMA4 = templated_format(GEMMA4_CALLS)

# By vLLM's names.
_REASONING_PARSERS: dict[str, Tags | None] = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "olmo3", "qwen3"), THINK),
    "gemma4": _GEMMA4_THOUGHT,
    "mistral": _MISTRAL_THINK,
    "none": None,
    "openai_gptoss": HARMONY,
}
_TOOL_CALL_PARSERS: dict[str, CallFormat | None] = {
    **dict.fromkeys(("granite", "granite4", "hermes", "llama3_json", "llama4_json"), HERMES),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), QWEN_XML),
    "gemma4": _GEMMA4,
    "mistral": MISTRAL,
    "openai": None,  # harmony has one parser for both
}


@dataclass(frozen=True)
class Markup:
    tags: Tags | None
    calls: CallFormat | None  # None for harmony
    is_known_to_reason: bool  # if not, its tags are a guess

    @property
    def is_harmony(self) -> bool:
        """gpt-oss's format, in which one parser reads both reasoning and calls."""
        return self.calls is None

    def markers(self, has_tools: bool) -> str:
        """A text with all that a parser needs to see, even if they are special tokens."""
        if self.calls is None:
            return " ".join(harmony.MARKERS)
        of_calls = self.calls.openers + self.calls.markers if has_tools else ()
        return " ".join([*(self.tags or ()), *of_calls])


class ParserNames(NamedTuple):
    """None where the checkpoint decides."""

    reasoning: str | None = None
    tool_calls: str | None = None

    @staticmethod
    def of(config: EngineConfig) -> "ParserNames":
        _check_name("reasoning_parser", config.reasoning_parser, _REASONING_PARSERS)
        _check_name("tool_call_parser", config.tool_call_parser, _TOOL_CALL_PARSERS)
        return ParserNames(config.reasoning_parser, config.tool_call_parser)


def detect_markup(
    template: str, added_tokens: Container[str], response_template: Any, names: ParserNames
) -> Markup:
    """The chat template comes first: a fine-tuned model keeps tokens that it no longer writes."""
    fields = (response_template or {}).get("fields", {})
    tags = _find_tags(template, fields) or _find_tags(added_tokens, {})
    if harmony.CHANNEL in template and harmony.MESSAGE in template:
        tags = HARMONY
    if names.reasoning is not None:
        tags = _REASONING_PARSERS[names.reasoning]

    calls = None if tags == HARMONY else _find_calls(template, fields)
    if names.tool_calls is not None:
        calls = _TOOL_CALL_PARSERS[names.tool_calls]

    if calls is None:
        return Markup(HARMONY, None, is_known_to_reason=True)
    if tags is None and names.reasoning is None:
        return Markup(THINK, calls, is_known_to_reason=False)
    return Markup(tags, calls, is_known_to_reason=tags is not None)


def _find_tags(evidence: Container[str], fields: Mapping[str, Any]) -> Tags | None:
    for tags in (THINK, _MISTRAL_THINK, _GEMMA4_THOUGHT):
        if tags.closer in evidence or tags.opener in evidence:
            return tags
    match fields.get("reasoning_content") or fields.get("thinking"):
        case {"open": str(opener), "close": str(closer)} if opener.strip() and closer.strip():
            return Tags(opener.strip(), closer.strip())
    return None


def _find_calls(template: str, fields: Mapping[str, Any]) -> CallFormat:
    if "<function=" in template and "<parameter=" in template:
        return QWEN_XML
    if MISTRAL.openers[0] in template:
        return MISTRAL

    own = fields.get("tool_calls") or (GEMMA4_CALLS if "<|tool_call>" in template else {})
    is_json_call = own.get("content") == "json" and "open" in own
    described = templated_format(own)
    if described is None or (is_json_call and described.openers[0].strip() in HERMES.openers):
        return HERMES
    return described


def _check_name(option: str, name: str | None, known: Mapping[str, Any]) -> None:
    if name is not None and (not isinstance(name, str) or name not in known):
        names = ", ".join(sorted(known))
        raise ConfigError(f"{option} {name!r} is not supported; use one of {names}")
