"""Streamed text equals the text of all the tokens, whatever the tokenizer."""

from functools import cache

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from octavo import LLM, SamplingParams
from octavo.engine.config import EngineConfig
from octavo.text.detokenizer import Detokenizer
from octavo.text.stop_strings import StopStrings
from octavo.text.tokenizer import Tokenizer, load_tokenizer
from tests.support.names import GPT2, HOUSE, T5

TEXTS = st.text("ab é鬱🙂\n.\ufffd", max_size=12)


def byte_fallback_tokenizer():
    """Like Llama 2's: words carry their space, and unknown characters are spelled in bytes."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "."]
    backend = Backend(
        models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return Tokenizer(
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    )


@cache
def pretrained_tokenizer(model):
    return load_tokenizer(EngineConfig(model))


@pytest.fixture(scope="module")
def byte_tokenizer(tiny):
    return pretrained_tokenizer(tiny("llama"))


@pytest.fixture(
    scope="module",
    params=["bytes", "fallback", *(pytest.param(m, marks=pytest.mark.slow) for m in (GPT2, T5))],
)
def tokenizer(request, byte_tokenizer):
    if request.param == "bytes":
        return byte_tokenizer
    if request.param == "fallback":
        return byte_fallback_tokenizer()
    return pretrained_tokenizer(request.param)


def stream(tokenizer, context, token_ids, skip_special=True):
    detokenizer = Detokenizer(tokenizer, context, skip_special)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


@given(parts=st.lists(TEXTS, min_size=2, max_size=4), skip_special=st.booleans())
def test_pieces_continue_the_prompt(tokenizer, parts, skip_special):
    context, *rest = (tokenizer.encode(part) for part in parts)
    token_ids = [token_id for part in rest for token_id in part]
    before = tokenizer.decode(context, skip_special)
    pieces = stream(tokenizer, context, token_ids, skip_special)
    assert before + "".join(pieces) == tokenizer.decode(context + token_ids, skip_special)


@given(token_ids=st.lists(st.integers(0, 262), max_size=40))
def test_invalid_bytes_decode_as_they_would_at_once(byte_tokenizer, token_ids):
    streamed = "".join(stream(byte_tokenizer, [], token_ids))
    assert streamed == byte_tokenizer.decode(token_ids, True)


@pytest.mark.parametrize(
    ("decoder", "spells_any_byte"),
    [
        (None, False),
        (decoders.ByteLevel(), True),
        (decoders.Sequence([decoders.Sequence([decoders.ByteFallback()])]), True),
        (decoders.Sequence([*[decoders.Fuse()] * 8, decoders.ByteFallback()]), True),
        (decoders.Replace("ByteLevel", "ByteFallback"), False),
    ],
    ids=["none", "byte-level", "nested", "late", "only-named"],
)
def test_byte_tokens_are_recognised_by_the_decoders_type(decoder, spells_any_byte):
    backend = Backend(models.BPE({"a": 0}, []))
    backend.decoder = decoder
    tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))
    assert tokenizer.spells_any_byte == spells_any_byte


@given(text=TEXTS)
def test_token_bytes_join_to_the_text(tokenizer, text):
    token_ids = tokenizer.encode("a" + text, add_special_tokens=False)
    joined = b"".join(
        tokenizer.token_bytes(token_id, first=i == 0) for i, token_id in enumerate(token_ids)
    )
    assert joined.decode() == tokenizer.decode(token_ids)


@given(
    pieces=st.lists(st.text("abc", max_size=3), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_stop_strings_match_a_search_of_the_whole_text(pieces, stops, include):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include else end - max(lengths)]
            break

    finder = StopStrings(stops)
    shown = ""
    for piece in pieces:
        safe, stop = finder.push(piece, may_stop=True)
        shown += safe
        if stop is not None:
            shown += stop if include else ""
            break
    assert shown + finder.flush() == expected


@pytest.mark.slow
def test_bytes_are_held_until_their_character_is_whole():
    tokenizer = pretrained_tokenizer(GPT2)
    assert stream(tokenizer, [13], [165, 105, 109]) == ["", "", "鬱", ""]
    assert stream(tokenizer, [13], [165, 105]) == ["", "", "\ufffd"]
    assert stream(tokenizer, [13, 165, 105], [109, 13]) == ["鬱", ".", ""]


@pytest.mark.slow
def test_t5_keeps_its_spaces():
    [output] = LLM(T5).generate(HOUSE, SamplingParams(temperature=0, logprobs=0))
    sample = output.outputs[0]
    assert sample.text == "Das Haus ist wunderbar."
    assert (
        "".join(entry.decoded_token for p in sample.logprobs for entry in p.values())
        == sample.text + "</s>"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "text", "stop_reason"),
    [
        ({"stop": "6, 7"}, " 5, ", "6, 7"),
        ({"stop": "6, 9"}, " 5, 6, 7, 8,", None),
        ({"stop": "8, 9"}, " 5, 6, 7, 8,", None),
        ({"stop": "6, 7", "include_stop_str_in_output": True}, " 5, 6, 7", "6, 7"),
        ({"stop": ",", "min_tokens": 3}, " 5, 6", ","),
        ({"stop": "6, 7", "detokenize": False}, "", "6, 7"),
        ({"stop_token_ids": [11]}, " 5", 11),
    ],
)
def test_stops(gpt2, options, text, stop_reason):
    [output] = gpt2.generate("1, 2, 3, 4,", SamplingParams(temperature=0, max_tokens=8, **options))
    sample = output.outputs[0]
    assert (sample.text, sample.stop_reason) == (text, stop_reason)
    assert sample.finish_reason == ("length" if stop_reason is None else "stop")
