import pytest
import transformers

from octavo import LLM, BeamSearchParams, InvalidRequestError, SamplingParams
from tests.support import oracle
from tests.support.names import CAT, GPT2, HOUSE, T5
from tests.support.tiny_models import EOS, random_prompts

OFTEN = list(range(0, 250, 9))  # so that beams end at different lengths


@pytest.fixture(scope="module", params=["llama", "flan-t5"])
def llm(request, tiny):
    return LLM(tiny(request.param), device="cpu", block_size=4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"length_penalty": 0.0},
        {"length_penalty": 2.0, "early_stopping": "never"},
        {"length_penalty": -1.0},
        {"early_stopping": True},
        {"repetition_penalty": 1.5, "min_tokens": 4},
    ],
    ids=str,
)
def test_beams_are_transformers(llm, options):
    prompts = random_prompts(1, 8, 22)
    params = BeamSearchParams(4, 12, stop_token_ids=OFTEN, **options)
    theirs = {k.replace("min_", "min_new_"): v for k, v in options.items()}
    for prompt, found in zip(prompts, llm.beam_search(prompts, params), strict=True):
        expected, scores = oracle.beams(
            llm.config.model, prompt, 4, 12, eos_token_id=[EOS, *OFTEN], **theirs
        )
        start = [] if llm.is_encoder_decoder else prompt
        assert [beam.tokens for beam in found.sequences] == [start + new for new in expected]
        if "repetition_penalty" not in options:  # ours are raw
            lengths = [len(new) ** params.length_penalty for new in expected]
            ours = [beam.cum_logprob / n for beam, n in zip(found.sequences, lengths, strict=True)]
            assert ours == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize("penalty", [1, 2])
def test_every_beam_has_its_own_logprobs_and_logits(llm, penalty):
    wanted = {"logprobs": 2, "prompt_logprobs": 1, "return_logits": True}
    params = SamplingParams(n=3, beam_width=3, repetition_penalty=penalty, **wanted)
    [output] = llm.generate(random_prompts(9), params)
    oracle.assert_logprobs_match(llm.config.model, output, tolerance=1e-4)
    for beam in output.outputs:
        assert beam.logits.argmax(1).tolist() == beam.logprobs.arrays.token_ids[:, 1].tolist()


@pytest.mark.parametrize(
    ("settings", "param"),
    [
        ({"beam_width": 0}, "beam_width"),
        ({"beam_width": 2, "n": 3}, "n"),
        ({"beam_width": 2, "top_p": 0.5}, "top_p"),
        ({"beam_width": 2, "temperature": 0.5}, "temperature"),
        ({"length_penalty": 2}, "length_penalty"),
    ],
)
def test_what_would_have_no_effect_is_refused(settings, param):
    with pytest.raises(InvalidRequestError) as refusal:
        SamplingParams(**settings)
    assert refusal.value.param == param


@pytest.mark.slow
def test_stop_strings_end_beams_as_in_transformers(gpt2):
    stops, tokenizer = [" the f", "nd ", ". "], transformers.AutoTokenizer.from_pretrained(GPT2)
    [found] = gpt2.beam_search(
        [{"prompt": CAT}], BeamSearchParams(4, 12, stop=stops, length_penalty=0)
    )
    prompt = tokenizer.encode(CAT)
    expected, _ = oracle.beams(
        GPT2, prompt, 4, 12, stop_strings=stops, tokenizer=tokenizer, length_penalty=0.0
    )
    assert [beam.tokens for beam in found.sequences] == [prompt + new for new in expected]
    stopped = [beam for beam in found.sequences if beam.finish_reason == "stop"]
    assert stopped
    for beam in stopped:
        assert tokenizer.decode(beam.tokens).startswith(beam.text + beam.stop_reason)


@pytest.mark.slow
def test_t5_small_translates_as_in_transformers():
    llm = LLM(T5, dtype="float32")
    [found] = llm.beam_search([HOUSE], BeamSearchParams(beam_width=4, max_tokens=20))
    expected, _ = oracle.beams(T5, llm.get_tokenizer().encode(HOUSE), 4, 20)
    assert [beam.tokens for beam in found.sequences] == expected
    assert found.sequences[0].text == "Das Haus ist wunderbar."
