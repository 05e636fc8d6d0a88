"""Batches that use most of an engine's features at once."""

import pytest

from octavo import SamplingParams
from tests.support import peft_oracle
from tests.support.tiny_models import VOCAB_SIZE, random_prompts


def workload(model):
    shared, *tails = random_prompts(35, 1, 13, 29)
    prompts = [
        *random_prompts(1, 15, 16, 17, seed=1),
        *(shared + tail for tail in tails),
        shared + tails[0],
    ]
    if "t5" in model:
        prompts = [
            {"prompt_token_ids": p, "decoder_prompt_token_ids": shared[: 5 * i]}
            for i, p in enumerate(prompts)
        ]
    sampling = [
        {"temperature": 0},
        {"seed": 1, "n": 2, "top_p": 0.9},
        {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 0.5},
        {"seed": 2, "top_k": 20, "min_tokens": 5, "stop_token_ids": list(range(0, 250, 12))},
    ]
    params = [
        SamplingParams(
            max_tokens=20 + i,
            logprobs=i % 3,
            prompt_logprobs=(None, 2, 0)[i % 3],
            **sampling[i % 4],
        )
        for i in range(len(prompts))
    ]
    return prompts, params


def featured_workload(folder, max_tokens=9):
    """Beams, a draft, two adapters and a prompt table: prompts, their params and their adapters."""
    [shared], [first, second] = random_prompts(35), peft_oracle.lora_requests(folder)
    table = peft_oracle.prompt_table(folder)
    virtual = {"prompt_token_ids": [*range(VOCAB_SIZE, VOCAB_SIZE + len(table)), *shared]}
    common = {"max_tokens": max_tokens, "logprobs": 1}
    beams = SamplingParams(n=3, beam_width=3, **common)
    seeded = SamplingParams(seed=0, repetition_penalty=1.2, **common)
    jobs = [
        (shared, beams, None),
        (shared, seeded, first),
        (shared[:20], beams, second),
        ({"prompt_token_ids": shared, "draft_token_ids": shared}, seeded, second),
        (virtual | {"prompt_embedding_table": table}, seeded, None),
        (virtual | {"prompt_embedding_table": -table}, beams, first),
    ]
    return [list(column) for column in zip(*jobs, strict=True)]


def generate_all(llm, model):
    """The plain workload's outputs, and the featured one's, from one batch."""
    (prompts, params), (more, more_params, loras) = (
        workload(model),
        featured_workload(llm.config.model),
    )
    loras = [None] * len(prompts) + loras
    outputs = llm.generate(prompts + more, params + more_params, lora_request=loras, use_tqdm=False)
    return outputs[: len(prompts)], outputs[len(prompts) :]


def assert_close(actual, expected):
    for ours, theirs in zip(samples(actual), samples(expected), strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)


def samples(outputs):
    return [sample for output in outputs for sample in output.outputs]
