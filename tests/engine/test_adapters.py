"""LoRA and prompt tuning, judged by PEFT."""

import json
import shutil

import peft
import pytest
import torch

from octavo import LLM, AsyncLLM, InvalidRequestError, LoRARequest, SamplingParams
from octavo.calls.lora import adapter_of
from octavo.cluster.config.options import ModelConfig
from octavo.cluster.gateway.lora_registry import LoraRegistry
from octavo.replicas.serve.adapter_store import AdapterStore
from tests.support import oracle, peft_oracle
from tests.support.forking import forked_children
from tests.support.tiny_models import VOCAB_SIZE, random_prompts

[PROMPT] = random_prompts(40)
PARAMS = SamplingParams(seed=0, max_tokens=8, logprobs=0, prompt_logprobs=0, ignore_eos=True)


def assert_equals_peer(output, peer, tolerance=1e-4):
    [sample] = output.outputs
    expected = peft_oracle.logprobs(peer, PROMPT, sample.token_ids)
    assert sample.logprobs.arrays.logprobs[:, 0].tolist() == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("model", ["llama", "gpt2", "flan-t5"])
def test_one_prompt_under_two_adapters_two_tables_and_none(tiny, model):
    folder = tiny(model)
    table = peft_oracle.prompt_table(folder)
    virtual = [*range(VOCAB_SIZE, VOCAB_SIZE + len(table)), *PROMPT]
    prompts = [PROMPT] * 3
    prompts += [{"prompt_token_ids": virtual, "prompt_embedding_table": t} for t in (table, -table)]
    loras = [None, *peft_oracle.lora_requests(folder), None, None]
    peers = [oracle.load(folder, "float32"), *peft_oracle.two_adapters(folder)]
    peers += [peft_oracle.with_prompt_table(folder, t) for t in (table, -table)]

    llm = LLM(folder, device="cpu", max_num_batched_tokens=50)
    for is_warm in (False, True):
        outputs = llm.generate(prompts, PARAMS, lora_request=loras)
        assert [output.num_cached_tokens > 0 for output in outputs] == [is_warm] * 5
        assert len({output.outputs[0].cumulative_logprob for output in outputs}) == 5
        for output, peer in zip(outputs, peers, strict=True):
            assert_equals_peer(output, peer)
    if model != "flan-t5":
        assert [entry is None for entry in outputs[-1].prompt_logprobs] == [True] * 5 + [False] * 40


def test_other_weights_under_the_same_name_path_or_tensors(tiny, tmp_path):
    llm = LLM(tiny("llama"), device="cpu", max_loras=1)
    for adapted in reversed(peft_oracle.two_adapters(tiny("llama"))):
        adapted.save_pretrained(tmp_path)
        config, tensors = (
            adapted.peft_config["default"].to_dict(),
            peft.get_peft_model_state_dict(adapted),
        )
        from_tensors = LoRARequest("a", 1, lora_tensors=tensors, lora_config=config)
        for request in (LoRARequest("a", 1, tmp_path), from_tensors):
            assert_equals_peer(llm.generate(PROMPT, PARAMS, lora_request=request)[0], adapted)
        [score] = llm.loglikelihood([(PROMPT, [5, 6])], lora_request=from_tensors)
        assert score.logprob == pytest.approx(
            sum(peft_oracle.logprobs(adapted, PROMPT, [5, 6])), abs=1e-4
        )


def test_a_bfloat16_adapter_on_a_float16_t5(tiny, tmp_path):
    adapted = peft_oracle.with_lora(tiny("t5")).to(torch.bfloat16)
    adapted.save_pretrained(tmp_path)
    peer = peft.PeftModel.from_pretrained(oracle.load.__wrapped__(tiny("t5"), "float32"), tmp_path)
    llm = LLM(tiny("t5"), device="cpu", dtype="float16")
    assert_equals_peer(
        llm.generate(PROMPT, PARAMS, lora_request=LoRARequest("a", 1, tmp_path))[0], peer, 0.02
    )


async def test_an_engine_process_that_has_room_for_one_adapter(tiny):
    requests, peers = (
        peft_oracle.lora_requests(tiny("llama")),
        peft_oracle.two_adapters(tiny("llama")),
    )
    room = max(adapter_of(request).num_bytes for request in requests)
    with forked_children():
        llm = AsyncLLM(tiny("llama"), device="cpu", max_lora_bytes=room)
    async with llm:
        for index in (0, 0, 1, 0):
            *_, last = [
                out async for out in llm.generate(PROMPT, PARAMS, lora_request=requests[index])
            ]
            assert_equals_peer(last, peers[index])


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny("llama"), device="cpu", max_lora_rank=8)


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        (("llama", 1), {}, "needs max_lora_rank of 20, but it is 8"),
        (("llama-biased", 0), {}, "is for another model"),
        (("gpt2", 0), {}, "no projection in this model"),
        (("llama", 0), {"use_dora": True}, "use_dora"),
        (("llama", 0), {"init_lora_weights": "pissa_niter_4"}, "changes the base model"),
        (("llama", 0), {"peft_type": "IA3"}, "only LORA"),
        (("llama", 0), {"lora_alpha": None}, "lora_alpha"),
        (("llama", 0), None, "has no adapter_config.json"),
    ],
)
def test_an_adapter_that_cannot_run_exactly_is_refused(
    tiny, llm, tmp_path, source, changes, message
):
    shutil.copytree(peft_oracle.lora_requests(tiny(source[0]))[source[1]].lora_path, tmp_path / "a")
    config = tmp_path / "a/adapter_config.json"
    if changes is None:
        config.unlink()
    else:
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(InvalidRequestError, match=f"lora_request .*{message}"):
        llm.generate(PROMPT, lora_request=LoRARequest("a", 1, tmp_path / "a"))


@pytest.mark.parametrize(
    ("table", "token", "param"),
    [
        (None, VOCAB_SIZE, "prompt"),
        (torch.ones(2, 48), VOCAB_SIZE + 2, "prompt"),
        (torch.ones(2, 47), 1, "prompt_embedding_table"),
        (torch.full((2, 48), torch.nan), 1, "prompt_embedding_table"),
        ([[1], [1, 2]], 1, "prompt_embedding_table"),
    ],
)
def test_a_bad_table_is_refused(llm, table, token, param):
    with pytest.raises(InvalidRequestError) as refusal:
        llm.generate({"prompt_token_ids": [token], "prompt_embedding_table": table})
    assert refusal.value.param == param


def test_plain_requests_pass_one_that_waits_for_an_adapter_slot(tiny):
    llm = LLM(tiny("llama"), device="cpu", max_loras=1)
    scheduler, loras = llm._engine.scheduler, [*peft_oracle.lora_requests(tiny("llama")), None]
    for request in llm._build([PROMPT] * 3, PARAMS, loras):
        scheduler.add(request)
    assert [delta.request_id for delta in llm._engine.step()] == ["0", "2"]


def test_a_servers_client_cannot_have_a_pickle_read(tiny, tmp_path):
    adapted, _ = peft_oracle.two_adapters(tiny("llama"))
    adapted.save_pretrained(tmp_path, safe_serialization=False)
    config = ModelConfig(model=tiny("llama"), enable_lora_routes=True)
    registry = LoraRegistry(config, AdapterStore({}, 2**20))
    with pytest.raises(InvalidRequestError, match=r"adapter_model\.bin is a pickle"):
        registry.load("a", str(tmp_path), limits=None)
