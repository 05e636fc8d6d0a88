"""Times beams, drafts and LoRA, for docs/performance.md. Each pair runs in turns.

python scripts/measure_features.py [MODEL]
"""

import sys
import time
from collections.abc import Callable
from random import Random
from statistics import median
from typing import Any

import torch

from octavo import LLM, BeamSearchParams, LoRARequest, SamplingParams
from octavo.bench.baselines import load_peer
from octavo.bench.workloads import WORKLOADS

REPEATS = 3
RANK = 16


def compare(
    llm: LLM, label: str, ours: Callable[[], Any], baseline: Callable[[], Any]
) -> list[Any]:
    """Prints the median times, and returns both results."""
    seconds: list[list[float]] = [[], []]
    results: list[Any] = [None, None]
    for _ in range(REPEATS):
        for index, run in enumerate((ours, baseline)):
            llm.reset_prefix_cache()
            start = time.perf_counter()
            results[index] = run()
            seconds[index].append(time.perf_counter() - start)
    own, other = map(median, seconds)
    print(f"{label}: {own:.2f} s against {other:.2f} s, {other / own:.2f}x", flush=True)
    return results


def greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False)


def beams(llm: LLM, peer: Any, prompts: list[list[int]]) -> None:
    def ours() -> list[list[int]]:
        found = llm.beam_search(prompts, BeamSearchParams(4, 32, ignore_eos=True))
        return [each.sequences[0].tokens for each in found]

    def theirs() -> Any:
        inputs = torch.tensor(prompts)
        options = {"num_beams": 4, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
        return peer.generate(inputs, attention_mask=torch.ones_like(inputs), **options).tolist()

    found, expected = compare(llm, "16 requests of 4 beams, against transformers", ours, theirs)
    print(f"  {sum(map(list.__eq__, found, expected))} of {len(found)} best beams agree")


def draft(llm: LLM, prompt: list[int]) -> None:
    def run(guess: list[int]) -> list[int]:
        given = {"prompt_token_ids": prompt, "draft_token_ids": guess}
        return llm.generate(given, greedy(64), use_tqdm=False)[0].outputs[0].token_ids

    right = run([])
    compare(llm, "A correct draft of 64 tokens, against none", lambda: run(right), lambda: run([]))


def adapters(llm: LLM, peer: Any) -> None:
    def random_adapter(name: int) -> LoRARequest:
        tensors = {}
        for path, module in peer.model.named_modules(prefix="model"):
            if isinstance(module, torch.nn.Linear):
                tensors[f"{path}.lora_A.weight"] = torch.randn(RANK, module.in_features) / 100
                tensors[f"{path}.lora_B.weight"] = torch.randn(module.out_features, RANK) / 100
        return LoRARequest(str(name), lora_tensors=tensors, lora_config={"lora_alpha": RANK})

    def run(loras: list[LoRARequest] | None) -> None:
        params = [greedy(job.new_tokens) for job in jobs]
        llm.generate([job.prompt for job in jobs], params, lora_request=loras, use_tqdm=False)

    jobs = WORKLOADS["mixed"].jobs(Random(0))
    loras = list(map(random_adapter, range(4))) * (len(jobs) // 4)
    compare(llm, "`mixed` over 4 adapters, against none", lambda: run(loras), lambda: run(None))


def main(model: str) -> None:
    llm, peer = LLM(model, dtype="float32", device="cpu"), load_peer(model, "float32")
    peer.generation_config.eos_token_id = None
    rng = Random(0)
    prompts = [rng.choices(range(100, 30_000), k=32) for _ in range(16)]
    beams(llm, peer, prompts)
    draft(llm, prompts[0])
    adapters(llm, peer)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else WORKLOADS["mixed"].model)
