"""What a checkpoint's files say about stopping and sampling."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from octavo.engine.errors import ConfigError, InvalidRequestError
from octavo.engine.sampling_params import SamplingParams

logger = logging.getLogger("octavo")

# generation_config.json's name: ours
_DEFAULTS = {
    "max_new_tokens": "max_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
}
_TOKEN_IDS = ("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id")
# These tell transformers how to run, or what else to return.
_WITHOUT_EFFECT = """assistant_confidence_threshold assistant_lookbehind cache_config
    cache_implementation compile_config disable_compile low_memory max_cache_len
    num_assistant_tokens num_assistant_tokens_schedule output_attentions output_hidden_states
    output_logits output_scores prefill_chunk_size prompt_lookup_num_tokens renormalize_logits
    return_dict_in_generate target_lookbehind transformers_version use_cache""".split()
# transformers' defaults, where they are not zero or empty. Some trainers write them all out.
_UNSET_VALUES = {
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "length_penalty": 1,
    "max_length": 20,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
}
_DEFAULTS_IN_CONFIG = {"repetition_penalty": 1, "temperature": 1, "top_k": 50, "top_p": 1}
_ONCE_IN_CONFIG = [
    *_DEFAULTS,
    *_UNSET_VALUES,
    *"""bad_words_ids begin_suppress_tokens forced_bos_token_id forced_eos_token_id min_length
    no_repeat_ngram_size suppress_tokens""".split(),
]


class Vocabulary(Protocol):
    """What a tokenizer knows about the end of a text."""

    @property
    def eos_token_id(self) -> int | None: ...

    @property
    def special_ids(self) -> Collection[int]: ...


@dataclass(frozen=True, slots=True)
class GenerationConfig:
    sampling_defaults: dict[str, Any]  # of `SamplingParams`
    # These two hold for every request.
    stop_strings: list[str]
    suppressed_token_ids: list[int]


def read_generation_config(
    stored: Mapping[str, Any], model: str, has_tokenizer: bool
) -> GenerationConfig:
    """Warns about each setting that transformers would apply, and that is not applied here."""
    rest = {name: value for name, value in stored.items() if value is not None}
    defaults = {}
    for theirs, ours in _DEFAULTS.items():
        value = _take(rest, theirs, ours)
        if value is not None:
            defaults[ours] = value
    if rest.pop("do_sample", None) is False:  # if it is absent, sampling is the default as in vLLM
        defaults["temperature"] = 0.0
    stop_strings = _take(rest, "stop_strings", "stop") if has_tokenizer else None
    suppressed = _take(rest, "suppress_tokens", "stop_token_ids")  # any list of ids

    ignored = [f"{name}={value!r:.40}" for name, value in rest.items() if _has_effect(name, value)]
    if ignored:
        logger.warning(
            "warning: %r has generation settings that are not applied: %s",
            model,
            ", ".join(ignored),
        )
    return GenerationConfig(defaults, stop_strings or [], suppressed or [])


def settings_in_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Older checkpoints have no generation_config.json, and keep its settings in config.json.

    Many of those list all of transformers' defaults, which say nothing about the model.
    """
    settings = {
        name: stored[name]
        for name in _ONCE_IN_CONFIG
        if stored.get(name) not in (None, _DEFAULTS_IN_CONFIG.get(name))
    }
    if "temperature" in settings:
        settings["do_sample"] = stored.get("do_sample")
    return settings


def eos_token_ids(
    generation: Mapping[str, Any],
    stored_config: Mapping[str, Any],
    default: int | list[int] | None,
    vocabulary: Vocabulary | None,
) -> list[int]:
    """Fine-tuning often changes the end token in only one of three files, so each one counts.

    `default` is the config's, or else its architecture's. An id that generation_config.json
    overrides may be left from another vocabulary, so it counts only if it is a special token.
    """
    own = generation.get("eos_token_id")
    token_ids = _as_list(default if own is None else own)
    if vocabulary is not None:
        overridden = _as_list(stored_config.get("eos_token_id"))
        token_ids += [token_id for token_id in overridden if token_id in vocabulary.special_ids]
        token_ids += _as_list(vocabulary.eos_token_id)
    return list(dict.fromkeys(token_ids))


def _take(settings: dict[str, Any], name: str, param: str) -> Any:
    """Removes and returns a setting, if it is a valid value for `param` of `SamplingParams`."""
    if name not in settings:
        return None
    try:
        params = SamplingParams(**{param: settings[name]})
    except InvalidRequestError:
        return None
    del settings[name]
    return getattr(params, param)


def _has_effect(name: str, value: Any) -> bool:
    if name.startswith("_") or name in _TOKEN_IDS or name in _WITHOUT_EFFECT:
        return False
    if name.endswith("_token_id"):  # 0 is a token
        return True
    return bool(value) and value != _UNSET_VALUES.get(name)


def _as_list(given: Any) -> list[int]:
    if given is None:
        return []
    token_ids = list(given) if isinstance(given, list) else [given]
    if not all(isinstance(token_id, int) for token_id in token_ids):
        raise ConfigError(f"the checkpoint's eos_token_id must be token ids, got {given!r}")
    return token_ids
