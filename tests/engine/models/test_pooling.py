"""Pooling against transformers and sentence-transformers."""

import json
import shutil
from copy import deepcopy

import numpy as np
import peft
import pytest
import torch
from numpy.testing import assert_allclose

from octavo import LLM, ConfigError, InvalidRequestError, LoRARequest, PoolingParams
from tests.support.names import MINILM, MS_MARCO
from tests.support.pooling_models import ENCODERS, expected, peer, sentence_transformer
from tests.support.simulated_engine import needs_interpreter
from tests.support.tiny_models import EOS, edit_config, edit_weights, random_prompts

RAW = PoolingParams(use_activation=False)
PROMPTS = [[max(token_id, 2) for token_id in ids] for ids in random_prompts(1, 7, 33, 20, 64)]
TEXTS = ["a cat", "", "The Dog sat", "word " * 300]
SMALL_STEPS = {"max_num_batched_tokens": 9, "block_size": 4}


def outputs(llm, prompts, params=RAW, **options):
    return [each.outputs.data for each in llm.encode(prompts, params, use_tqdm=False, **options)]


def assert_all_close(actual, wanted, atol=1e-4):
    for ours, theirs in zip(actual, wanted, strict=True):
        assert_allclose(ours, theirs, atol=atol, rtol=0, strict=True)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        *[(name, "sequence") for name in ENCODERS],
        *[(name, "sequence") for name in ("llama", "gpt2", "opt-350m", "gemma2", "qwen3.5")],
        *[(name, "token") for name in ("bert", "qwen2", "gpt2")],
    ],
)
def test_a_head_gives_transformers_logits(pooling_model, name, head):
    folder = pooling_model(name, head)
    llm = LLM(folder, device="cpu", **SMALL_STEPS)
    wanted = [expected(folder, head, prompt) for prompt in PROMPTS]
    assert_all_close(outputs(llm, PROMPTS), wanted)
    assert_all_close(outputs(llm, PROMPTS[::-1]), wanted[::-1])  # a decoder has them cached


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_is_read_from_under_any_head(pooling_model, name):
    folder = pooling_model(name, "masked")
    llm = LLM(folder, device="cpu")
    wanted = [expected(folder, "body", prompt) for prompt in PROMPTS]
    assert_all_close(outputs(llm, PROMPTS, pooling_task="token_embed"), wanted)
    assert_all_close(outputs(llm, PROMPTS, None), [x[0] / np.linalg.norm(x[0]) for x in wanted])


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_candidates_share_their_prompt(pooling_model, name):
    folder = pooling_model(name, "sequence", num_labels=1)
    prompt, *endings = random_prompts(50, 3, 5, 4)
    inputs = [prompt + ending for ending in endings] + [[*prompt, EOS, EOS]]  # which is padding
    results = LLM(folder, device="cpu").classify(inputs, RAW, use_tqdm=False)

    shared = [50, 50, 49] if name == "llama" else [48] * 3  # a state is kept at a block's end
    assert [result.num_cached_tokens for result in results] == [0, *shared]
    wanted = [expected(folder, "sequence", ids) for ids in inputs]
    assert_all_close([np.float32(result.outputs.probs) for result in results], wanted)


@pytest.mark.parametrize("kind", ["last", "mean", "cls", "max"])
def test_no_chunk_hit_or_preemption_changes_a_bit(tiny, kind):
    options = {"device": "cpu", "runner": "pooling", "pooler_config": {"pooling_type": kind}}
    whole = outputs(LLM(tiny("mistral"), **options), PROMPTS)
    reduce = {"last": lambda x: x[-1], "cls": lambda x: x[0]}.get(kind)
    reduce = reduce or (lambda x: getattr(x, kind)(axis=0))
    assert_all_close(whole, [reduce(expected(tiny("mistral"), "body", ids)) for ids in PROMPTS])

    small = LLM(tiny("mistral"), num_kv_blocks=16, **options, **SMALL_STEPS)
    assert_all_close(outputs(small, PROMPTS * 2), whole * 2, atol=0)
    [again] = small.encode(PROMPTS[-1], use_tqdm=False)
    assert again.num_cached_tokens == (63 if kind == "last" else 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {"kernel_backend": "reference"},
        pytest.param({"kernel_backend": "triton"}, marks=needs_interpreter),
        {"overlap_steps": True, "max_num_seqs": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["bert", "mpnet", "llama"])
def test_ranks_and_backends(pooling_model, name, options):
    folder = pooling_model(name, "sequence")
    with LLM(folder, device="cpu", **options) as llm:
        wanted = [expected(folder, "sequence", prompt) for prompt in PROMPTS[:3]]
        assert_all_close(outputs(llm, PROMPTS[:3]), wanted)


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({}, lambda x: x.softmax(0)),
        ({"num_labels": 1}, torch.sigmoid),
        ({"problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"problem_type": "regression"}, lambda x: x),
    ],
)
def test_the_activation_follows_the_problem(pooling_model, settings, activation):
    folder = pooling_model("bert", "sequence", **settings)
    wanted = activation(torch.tensor(expected(folder, "sequence", PROMPTS[1])))
    assert_all_close(outputs(LLM(folder, device="cpu"), PROMPTS[1], None), [wanted.numpy()])


def test_a_pair_is_cut_and_typed_as_its_tokenizer_does(pooling_model):
    folder = pooling_model("bert", "sequence", num_labels=1)
    llm = LLM(folder, device="cpu")
    tokenizer = deepcopy(llm.get_tokenizer())
    pairs = [("abcdefghijklm"[:a], "nopqrstuvwxyz"[:b]) for a in (1, 4, 9, 13) for b in (2, 9, 12)]
    for limit, side in [(12, "right"), (13, "right"), (12, "left")]:
        tokenizer.truncation_side = side
        params = PoolingParams(truncate_prompt_tokens=limit, truncation_side=side)
        results = llm.score(*zip(*pairs, strict=True), params, use_tqdm=False)
        for pair, result in zip(pairs, results, strict=True):
            inputs = tokenizer(*pair, truncation=True, max_length=limit)
            assert result.prompt_token_ids == inputs["input_ids"]
            [logit] = expected(folder, "sequence", inputs.pop("input_ids"), **inputs)
            assert result.outputs.score == pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-5)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_an_adapter_an_update_and_sleep(pooling_model, tmp_path, name):
    folder = pooling_model(name, "sequence")
    targets = ["query", "value", "q_proj", "down_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(deepcopy(peer(folder, "sequence")), config).eval()
    adapted.save_pretrained(tmp_path)
    wanted = [expected(folder, "sequence", prompt, adapted) for prompt in PROMPTS]

    llm = LLM(folder, device="cpu")
    assert np.abs(outputs(llm, PROMPTS)[2] - wanted[2]).max() > 1e-2
    assert_all_close(outputs(llm, PROMPTS, lora_request=LoRARequest("a", 1, tmp_path)), wanted)
    llm.sleep(2)
    llm.wake_up()
    llm.update_weights(adapted.merge_and_unload().state_dict(), version="merged")
    assert_all_close(outputs(llm, PROMPTS), wanted)
    assert llm.classify([5], use_tqdm=False)[0].weight_version == "merged"


def test_an_input_that_is_not_finite_harms_no_other(pooling_model, tmp_path):
    folder = shutil.copytree(pooling_model("bert", "sequence"), tmp_path / "model")
    edit_weights(folder, lambda w: w["bert.embeddings.word_embeddings.weight"][9].fill_(np.inf))
    bad, good = LLM(folder, device="cpu").classify([[5, 9], [5, 6]], RAW, use_tqdm=False)
    assert ("not finite" in bad.error, np.isnan(bad.outputs.probs).all()) == (True, True)
    assert_allclose(good.outputs.probs, expected(str(folder), "sequence", [5, 6]), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["cls", "max", "mean"])
def test_the_modules_of_sentence_transformers(pooling_model, tmp_path, mode):
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    more = {"cls": [], "max": [Normalize()], "mean": [Dense(48, 20), Dense(20, 9), Normalize()]}
    prompts = {"prompts": {"query": "ask "}, "default_prompt_name": "query"}
    body = pooling_model("bert", "body")
    model, folder = sentence_transformer(body, tmp_path, mode, more[mode], **prompts)
    llm = LLM(folder, device="cpu")
    llm.update_weights(body)  # which has no Dense

    assert_all_close(outputs(llm, TEXTS, None, truncate_prompt_tokens=-1), model.encode(TEXTS))
    scores = [result.outputs.score for result in llm.score(TEXTS[0], TEXTS[:3], use_tqdm=False)]
    vectors = model.encode(TEXTS[:3])
    assert_allclose(scores, model.similarity(vectors[0], vectors)[0], atol=1e-5)
    with pytest.raises(InvalidRequestError, match="maximum context length is 40"):
        llm.embed(TEXTS)


@pytest.mark.slow
def test_the_published_models_match_sentence_transformers():
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = [*TEXTS, "Paris is the capital of France. " * 25, "naïve 你好 🙂"]
    cut = {"truncate_prompt_tokens": -1}
    ours = outputs(LLM(MINILM, device="cpu"), texts, None, **cut)
    assert_all_close(ours, SentenceTransformer(MINILM, device="cpu").encode(texts))

    pairs = [("What is the capital of France?", text) for text in [*texts, "word " * 600]]
    results = LLM(MS_MARCO, device="cpu").score(*zip(*pairs, strict=True), use_tqdm=False, **cut)
    wanted = CrossEncoder(MS_MARCO, device="cpu").predict(pairs)
    assert_allclose([result.outputs.score for result in results], wanted, atol=1e-4, rtol=0)


def with_modules(source, folder, *names, **pooling):
    shutil.copytree(source, folder)
    kinds = [name if "." in name else f"sentence_transformers.models.{name}" for name in names]
    modules = [{"type": kind, "path": f"{index}"} for index, kind in enumerate(kinds)]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1").mkdir()
    (folder / "1" / "config.json").write_text(json.dumps(pooling))
    return folder


def test_a_language_model_that_embeds_still_generates_if_it_has_a_head(tiny, tmp_path):
    modules = ("Transformer", "Pooling")
    folder = with_modules(tiny("qwen2"), tmp_path / "m", *modules, pooling_mode_lasttoken=True)
    wanted = [expected(tiny("qwen2"), "body", PROMPTS[1])[-1]]
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 32}')
    llm = LLM(folder, device="cpu")
    assert_all_close(outputs(llm, PROMPTS[1], None), wanted)
    assert llm.generate("a" * 40, use_tqdm=False)[0].outputs[0].token_ids
    with pytest.raises(InvalidRequestError, match="maximum context length is 32"):
        llm.embed("a" * 40)

    unsupported = with_modules(tiny("qwen2"), tmp_path / "u", *modules, "LayerNorm")
    assert LLM(unsupported, device="cpu").generate("a", use_tqdm=False)[0].finished

    edit_weights(folder, lambda weights: weights.pop("lm_head.weight"))
    llm = LLM(folder, device="cpu")
    assert_all_close(outputs(llm, PROMPTS[1], None), wanted)
    for call in (llm.generate, llm.perplexity):
        with pytest.raises(InvalidRequestError, match="model only pools"):
            call("ab")


def test_dimensions_are_cut_before_normalising(pooling_model, tmp_path):
    folder = shutil.copytree(pooling_model("bert", "body"), tmp_path / "model")
    with pytest.raises(InvalidRequestError, match="dimensions needs a Matryoshka model"):
        LLM(folder, device="cpu").embed("a", PoolingParams(dimensions=8))

    edit_config(folder, matryoshka_dimensions=[8, 16])
    llm = LLM(folder, device="cpu")
    start = expected(str(folder), "body", PROMPTS[1])[0, :8]
    cut = outputs(llm, PROMPTS[1], PoolingParams(dimensions=8))
    assert_all_close(cut, [start / np.linalg.norm(start)])
    with pytest.raises(InvalidRequestError, match=r"one of \[8, 16\]"):
        llm.embed("a", PoolingParams(dimensions=9))


def test_what_cannot_pool_is_refused_by_name(tiny, pooling_model, tmp_path):
    bert = pooling_model("bert", "body")
    custom = with_modules(bert, tmp_path / "a", "Transformer", "Pooling", "mine.Normalize")
    weighted = with_modules(bert, tmp_path / "b", "Transformer", "Pooling", pooling_mode="weighted")
    for model, options, words in [
        (custom, {}, "mine.Normalize, which is not supported"),
        (weighted, {}, "'weighted' is not supported"),
        (bert, {"runner": "generate"}, "cannot generate"),
        (bert, {"pooler_config": {"step_tag_id": 1}}, "step_tag_id"),
        (bert, {"speculative_config": {"method": "ngram"}}, "speculative_config"),
        (tiny("t5"), {"runner": "pooling"}, "cannot pool"),
        (tiny("llama"), {"convert": "classify"}, "lacks the weight score.weight"),
    ]:
        with pytest.raises(ConfigError, match=words):
            LLM(model, device="cpu", **options)

    with pytest.raises(InvalidRequestError, match="runner pooling"):
        LLM(tiny("llama"), device="cpu").embed("a")
    classifier = LLM(pooling_model("bert", "sequence"), device="cpu")
    with pytest.raises(InvalidRequestError, match="cannot embed; it does classify"):
        classifier.embed("a")
    with pytest.raises(InvalidRequestError, match="one label"):
        classifier.score("a", "b")
