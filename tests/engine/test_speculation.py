"""`speculative_config`: a draft model or an MTP layer saves steps, and changes no output."""

import json
import shutil
from copy import deepcopy
from dataclasses import replace
from unittest.mock import patch

import pytest

from octavo import LLM, ConfigError, SamplingParams
from octavo.engine.draft_model import DraftModel
from octavo.engine.scheduling import speculation
from tests.support import oracle, peft_oracle
from tests.support.forking import forked_children
from tests.support.mtp import Mtp
from tests.support.tiny_models import RECURRENT_FAMILIES, edit_config, random_prompts

OPTIONS = {"device": "cpu", "block_size": 4, "max_num_batched_tokens": 24, "max_model_len": 128}
PROMPTS = random_prompts(30, 3, 11)
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=2)
# So hot that the noise, which both models share, often decides.
HOT = replace(GREEDY, temperature=6, seed=1)
EDITED = replace(HOT, top_k=90, top_p=0.95, repetition_penalty=1.2, frequency_penalty=0.3, n=2)


def samples(llm, prompts, params, **options):
    return [each for output in llm.generate(prompts, params, **options) for each in output.outputs]


def totals(found):
    drafted = sum(sample.num_draft_tokens for sample in found)
    return sum(sample.num_accepted_tokens for sample in found), drafted


def assert_same(found, expected):
    assert [(each.token_ids, each.logprobs) for each in found] == [
        (each.token_ids, each.logprobs) for each in expected
    ]


def compare(folder, config, params, prompts=PROMPTS, **options):
    """Returns the accepted and the drafted tokens."""
    with forked_children():
        with LLM(folder, **OPTIONS | options) as plain:
            expected = samples(plain, prompts, params)
        with LLM(folder, speculative_config=config, **OPTIONS | options) as llm:
            found = samples(llm, prompts, params)
    assert_same(found, expected)
    return totals(found)


@pytest.fixture
def never_backs_off(monkeypatch):
    monkeypatch.setattr(speculation, "_LEAST_CHANCE", 0)


@pytest.fixture(scope="module")
def with_mtp(tiny, tmp_path_factory):
    return Mtp(tiny("qwen3.5")).save_beside(tiny("qwen3.5"), tmp_path_factory.mktemp("mtp") / "m")


@pytest.mark.parametrize("model", ["llama", "qwen3.5", "gemma4", "gpt-oss", "t5"])
@pytest.mark.parametrize("params", [GREEDY, EDITED], ids=["greedy", "seeded"])
def test_a_model_that_drafts_for_itself_is_always_right(tiny, model, params):
    accepted, drafted = compare(tiny(model), {"model": tiny(model)}, params, PROMPTS[:2])
    assert accepted == drafted >= 24


@pytest.mark.parametrize(
    ("model", "draft", "options"),
    [
        ("qwen3.5", "gemma4", {}),
        ("gpt-oss", "qwen3-next", {"overlap_steps": True}),
        ("llama", "gpt2", {"num_kv_blocks": 16}),
        ("qwen3.5", "qwen3.5-moe", {"num_kv_blocks": 16, "overlap_steps": True}),
        ("gemma3", "llama", {"enable_prefix_caching": False, "prompt_lookup_tokens": 2}),
        pytest.param("qwen3.5", "gpt2", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_any_family_drafts_for_any_other(tiny, never_backs_off, model, draft, options):
    config = {"model": tiny(draft), "num_speculative_tokens": 4, "quantization": "int8"}
    accepted, drafted = compare(tiny(model), config, HOT, **options)
    assert 0 < accepted < drafted


def test_beside_grammars_adapters_beams_and_stops(tiny):
    folder = tiny("llama")
    [adapter, _] = peft_oracle.lora_requests(folder)
    params = [
        replace(HOT, structured_outputs={"regex": "[ -~]{30}"}, ignore_eos=False),
        replace(HOT, stop_token_ids=list(range(20)), min_tokens=5),
        SamplingParams(n=2, beam_width=2, max_tokens=8),
    ]
    found, expected = (
        samples(LLM(folder, **OPTIONS, **own), PROMPTS, params, lora_request=[None, adapter, None])
        for own in ({"speculative_config": {"model": folder}}, {})
    )
    assert_same(found, expected)
    assert [sample.num_accepted_tokens > 0 for sample in found] == [True, True, False, False]


@pytest.mark.parametrize("size", [258, 320])
def test_padded_vocabularies_may_differ(tiny, tmp_path, never_backs_off, size):
    peer = deepcopy(oracle.load(tiny("qwen3"), "float32"))
    peer.resize_token_embeddings(size)
    peer.save_pretrained(tmp_path)
    accepted, _ = compare(tiny("qwen3"), {"model": tmp_path}, HOT)
    assert accepted > 0


def test_a_draft_model_with_a_shorter_context_stops_there(tiny, tmp_path):
    draft = shutil.copytree(tiny("qwen3"), tmp_path / "draft")
    edit_config(draft, max_position_embeddings=20)
    accepted, _ = compare(tiny("qwen3"), {"model": draft}, GREEDY, [PROMPTS[2]])
    assert 0 < accepted < 9

    llm = LLM(tiny("qwen3"), speculative_config={"model": draft}, **OPTIONS)
    with patch.object(
        DraftModel, "propose", autospec=True, side_effect=DraftModel.propose
    ) as guess:
        llm._engine.reset()
        llm.generate([PROMPTS[0]], GREEDY)
    assert guess.call_count == 1, "asking again would keep the steps from overlapping"


@pytest.mark.parametrize("model", ["llama", "qwen3.5"])
def test_a_draft_model_reads_a_long_prompt_once_over_several_rounds(tiny, model):
    options = {"device": "cpu", "max_num_batched_tokens": 16}
    llm = LLM(tiny(model), speculative_config={"model": tiny(model)}, **options)
    draft = llm._engine.runner.draft
    with patch.object(draft, "launch", wraps=draft.launch) as launch:
        accepted, _ = totals(samples(llm, random_prompts(200), GREEDY))
    assert accepted > 10
    assert sum(call.args[0].spans.lengths.sum() for call in launch.call_args_list) < 200 + 2 * 24


def test_it_backs_off_while_guesses_fail_and_then_returns(tiny):
    llm = LLM(tiny("llama"), device="cpu", speculative_config={"model": tiny("gpt2")})
    [useless] = samples(llm, [PROMPTS[0]], replace(GREEDY, max_tokens=200))
    assert useless.num_draft_tokens < 12
    agreed = replace(GREEDY, max_tokens=200, logit_bias={7: 100})
    *_, useful = (samples(llm, [PROMPTS[0]], agreed)[0] for _ in range(4))
    assert useful.num_accepted_tokens > 140


def test_a_large_batch_is_not_drafted_for(tiny):
    llm = LLM(tiny("llama"), device="cpu", speculative_config={"model": tiny("llama")})
    assert totals(samples(llm, random_prompts(*[5] * 48), GREEDY)) == (0, 0)
    assert totals(samples(llm, [PROMPTS[0]], GREEDY))[0] > 12


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_after_sleep_and_an_update_without_the_drafts_weights(tiny, with_mtp, method):
    config = {"method": method, "model": tiny("qwen3.5") if method == "draft_model" else None}
    llm = LLM(with_mtp, speculative_config=config, **OPTIONS)
    before = samples(llm, [PROMPTS[0]], HOT)
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(oracle.load(tiny("qwen3.5"), "float32").state_dict())
    after = samples(llm, [PROMPTS[0]], HOT)
    assert_same(after, before)
    assert totals(after)[0] > 5


@pytest.mark.parametrize("model", RECURRENT_FAMILIES)
def test_mtp_guesses_what_transformers_layers_would(tiny, tmp_path, never_backs_off, model):
    mtp = Mtp(tiny(model))
    folder = mtp.save_beside(tiny(model), tmp_path / "model")
    llm = LLM(folder, speculative_config={"method": "mtp"}, **OPTIONS)
    scheduler = llm._engine.scheduler
    retire = scheduler.retire
    rounds = []

    def note_guesses(result):
        if result.drafts is not None:
            [sequence] = scheduler.running
            rounds.append((list(sequence.tokens.ids), result.drafts.tolist()))
        return retire(result)

    scheduler.retire = note_guesses
    [output] = llm.generate([PROMPTS[0]], replace(GREEDY, max_tokens=8))
    oracle.assert_logprobs_match(tiny(model), output, tolerance=2e-4)
    assert len(rounds) >= 4
    for token_ids, guesses in rounds:
        assert guesses == mtp.propose(token_ids, len(guesses))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_kv_blocks": 16, "overlap_steps": True},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_mtp_changes_no_output(with_mtp, never_backs_off, options):
    accepted, drafted = compare(with_mtp, {"method": "mtp"}, EDITED, PROMPTS[:2], **options)
    assert 10 < accepted < drafted


def test_ngram_is_prompt_lookup(tiny):
    config = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}
    accepted, _ = compare(tiny("llama"), config, replace(GREEDY, logit_bias={7: 100}))
    assert accepted > 30


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("small", "must be a mapping"),
        ({}, "needs a model"),
        ({"method": "eagle"}, "method 'eagle'"),
        ({"method": "mtp", "model": "a"}, "has a model, but the method mtp"),
        ({"model": "a", "acceptance_method": "typical"}, "'acceptance_method'"),
        ({"model": "a", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"model": "a", "quantization": "int3"}, "quantization 'int3'"),
        ({"model": 3}, "must be text"),
        ({"method": "mtp"}, "LlamaForCausalLM has no MTP"),
    ],
)
def test_bad_options_are_refused_by_name(tiny, config, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny("llama"), speculative_config=config)


def test_models_that_cannot_draft_are_refused_by_name(tiny, tmp_path):
    def assert_refused(model, config, message):
        with pytest.raises(ConfigError, match=message):
            LLM(tiny(model), speculative_config=config)

    assert_refused("qwen3.5", {"method": "mtp"}, r"has no mtp\.\* weights")
    assert_refused("llama", {"model": tiny("t5")}, "needs an encoder exactly if")

    draft = shutil.copytree(tiny("llama"), tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())["model"]
    tokenizer["vocab"] |= {"a": tokenizer["vocab"]["b"], "b": tokenizer["vocab"]["a"]}
    edit_config(draft, "tokenizer.json", model=tokenizer)
    assert_refused("llama", {"model": draft}, "has another vocabulary")
    edit_config(draft, vocab_size=1000)
    assert_refused("llama", {"model": draft}, "a vocabulary of 1000 tokens, and not 263")
