"""Stops and bans hold however the tokenizer spells them."""

import io
import json
import shutil

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from octavo import LLM, SamplingParams
from octavo.engine.request import Delta, Request
from octavo.text.streams import TextStream
from tests.support.tiny_models import BOS, EOS, VOCAB_SIZE


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny("llama"), device="cpu", num_kv_blocks=32)


def streamed(llm, written, **settings):
    """The text and the stop, if the model were to write these tokens."""
    params = SamplingParams(**settings)
    stream = TextStream(Request("a", [1], params, 0), llm._tokenizer, lambda *_: None)
    text = ""
    for token_id in llm.get_tokenizer().encode(written, add_special_tokens=False):
        delta = Delta("a", 0, [token_id])
        stream.push(delta)
        text += delta.text
        if delta.finish_reason:
            return text, delta.stop_reason
    return text, None


@pytest.mark.parametrize(
    ("written", "stop", "skipping", "showing"),
    [
        ("ab<s>cd", "<s>", "ab", "ab"),
        ("a</s>b<s>cd", "<s>", "ab", "a</s>b"),
        ("a<s>x\n<s>user:", "\n<s>user", "ax", "a<s>x"),
        ("a<s>b<s></s>c", "<s></s>", "ab", "a<s>b"),
    ],
)
def test_a_stop_may_hold_special_tokens(llm, written, stop, skipping, showing):
    assert streamed(llm, written, stop=stop) == (skipping, stop)
    assert streamed(llm, written, stop=stop, skip_special_tokens=False) == (showing, stop)
    included = streamed(llm, written, stop=stop, include_stop_str_in_output=True)
    assert included == (skipping + stop, stop)


def test_a_skipped_token_is_no_text_to_other_stops(llm):
    assert streamed(llm, "a<s>b", stop=["s", "<s>x"]) == ("ab", None)
    assert streamed(llm, "xa<s>b", stop="ab") == ("x", "ab")


@pytest.mark.parametrize("skip_special_tokens", [True, False])
@pytest.mark.parametrize("beam_width", [None, 2])
def test_a_special_token_stops_samples_and_beams(llm, skip_special_tokens, beam_width):
    settings = {"beam_width": beam_width, "skip_special_tokens": skip_special_tokens}
    params = SamplingParams(temperature=0, logit_bias={BOS: 100}, max_tokens=9, **settings)
    params.stop = "<s>"
    [sample] = llm.generate("Hi", params)[0].outputs
    assert (sample.token_ids, sample.text, sample.stop_reason) == ([BOS], "", "<s>")

    # A search that the engine ends there is the one that the same stop token gives.
    params.logit_bias = {BOS: 3, EOS: -100}
    [by_text] = llm.generate("Hi", params)[0].outputs
    params.stop = None
    params.stop_token_ids = [BOS]
    [by_id] = llm.generate("Hi", params)[0].outputs
    assert by_text.token_ids == by_id.token_ids


@pytest.fixture(scope="module", params=[("bpe", "llama"), ("unigram", "t5")], ids=lambda p: p[0])
def with_sentencepiece(request, tiny, tmp_path_factory):
    """A checkpoint with no tokenizer.json, and SentencePiece's own reading of its vocabulary."""
    algorithm, name = request.param
    folder = tmp_path_factory.mktemp("sentencepiece") / "model"
    shutil.copytree(tiny(name), folder, ignore=shutil.ignore_patterns("tokenizer*"))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat", *(f"{letter}the" for letter in "abcdefghijk")] * 50),
        model_writer=model,
        model_type=algorithm,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    proto = ModelProto.FromString(model.getvalue())
    for piece in sorted({"the", "▁the"} - {each.piece for each in proto.pieces}):
        proto.pieces.add(piece=piece, score=-1)  # training on so little text may miss one
    content = proto.SerializeToString()
    file, kind = ("spiece.model", "T5") if name == "t5" else ("tokenizer.model", "Llama")
    (folder / file).write_bytes(content)
    settings = {"tokenizer_class": f"{kind}Tokenizer", "extra_ids": 0}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    llm = LLM(folder, device="cpu", num_kv_blocks=32)
    return llm, sentencepiece.SentencePieceProcessor(model_proto=content)


def test_a_sentencepiece_model_is_tokenizer_enough(with_sentencepiece):
    llm, processor = with_sentencepiece
    [output] = llm.generate({"prompt": "the cat", "add_special_tokens": False})
    assert output.prompt_token_ids == processor.encode("the cat")


def test_a_bad_word_is_banned_with_and_without_its_space(with_sentencepiece):
    llm, processor = with_sentencepiece
    for piece in ("▁the", "the"):
        token_id = processor.piece_to_id(piece)
        assert token_id != processor.unk_id()
        biases = dict.fromkeys(range(VOCAB_SIZE), -100) | {token_id: 100}
        for bad_words, is_written in [(None, True), (["the"], False), ([" the"], False)]:
            params = SamplingParams(max_tokens=1, logit_bias=biases, bad_words=bad_words)
            [sample] = llm.generate("the cat", params)[0].outputs
            assert (sample.token_ids == [token_id]) == is_written
