"""Teaches a model to use short words, with TRL's GRPO and rollouts from Octavo. See docs/rl.md."""

import argparse
import time
from itertools import product
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model_state_dict
from trl import GRPOConfig, GRPOTrainer

from octavo import LLM, LoRARequest, RequestOutput, SamplingParams

QUESTIONS = ["What is a {}?", "Describe a {}.", "Tell me about a {}.", "Why would I need a {}?"]
THINGS = "bicycle violin lighthouse compass greenhouse telescope library ladder".split()
MAX_TOKENS = 24


def short_words(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """The reward: the share of an answer's words that have at most four letters."""
    answers = [message["content"].split() for [message] in completions]
    return [mean(len(word) <= 4 for word in words) if words else 0 for words in answers]


class Rollouts:
    """TRL's `rollout_func`. It brings the engine up to date, and samples."""

    def __init__(self, llm: LLM, compares: bool) -> None:
        self.llm = llm
        self.comparison = Comparison() if compares else None

    def __call__(self, prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
        start = time.perf_counter()
        model = trainer.model
        adapter = None
        if hasattr(model, "peft_config"):
            config = model.peft_config["default"].to_dict()
            tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
            adapter = LoRARequest("policy", lora_tensors=tensors, lora_config=config)
        else:
            self.llm.update_weights(model.state_dict(), version=trainer.state.global_step)
        # No seed: TRL repeats a prompt for each of its samples, and they must differ.
        params = SamplingParams(max_tokens=MAX_TOKENS, logprobs=0, detokenize=False)
        outputs = self.llm.chat(prompts, params, lora_request=adapter, use_tqdm=False)
        if self.comparison is not None:
            self.comparison.add(trainer, outputs, time.perf_counter() - start)
        return {
            "prompt_ids": [output.prompt_token_ids for output in outputs],
            "completion_ids": [output.outputs[0].token_ids for output in outputs],
            "logprobs": list(map(logprobs_of, outputs)),
        }


def logprobs_of(output: RequestOutput) -> list[float]:
    [sample] = output.outputs
    assert sample.logprobs is not None
    return list(map(float, sample.logprobs.arrays.logprobs[:, 0]))


class Comparison:
    """For `--compare`: the trainer scores each rollout, and samples for the same prompts."""

    def __init__(self) -> None:
        self.largest_gap = 0.0
        self.ours_s = 0.0
        self.theirs_s = 0.0

    @torch.no_grad()
    def add(self, trainer: GRPOTrainer, outputs: list[RequestOutput], seconds: float) -> None:
        model = trainer.model.eval()
        for output in outputs:
            token_ids = output.outputs[0].token_ids
            inputs = torch.tensor([output.prompt_token_ids + token_ids], device=model.device)
            logits = model(inputs, logits_to_keep=len(token_ids) + 1).logits[0, :-1]
            theirs = logits.log_softmax(dim=1)[range(len(token_ids)), token_ids].cpu()
            gap = (theirs - torch.tensor(logprobs_of(output))).abs().max().item()
            self.largest_gap = max(self.largest_gap, gap)

        prompts = {"input_ids": [output.prompt_token_ids for output in outputs]}
        batch = trainer.processing_class.pad(prompts, padding_side="left", return_tensors="pt")
        start = time.perf_counter()
        model.generate(**batch.to(model.device), generation_config=trainer.generation_config)
        self.theirs_s += time.perf_counter() - start
        self.ours_s += seconds
        model.train()

    def __str__(self) -> str:
        times = f"{self.ours_s:.1f} s against {self.theirs_s:.1f} s for the trainer's generate"
        return (
            f"Rollouts and updates took {times}, {self.theirs_s / self.ours_s:.1f}x.\n"
            f"Logprobs differ from the trainer's by at most {self.largest_gap:.1e}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--lora", action="store_true", help="Train an adapter, not all weights.")
    parser.add_argument("--compare", action="store_true", help="Also run the trainer's generate.")
    arguments = parser.parse_args()

    texts = [question.format(thing) for question, thing in product(QUESTIONS, THINGS)]
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in texts]
    # A small KV cache leaves the memory to the trainer.
    llm = LLM(arguments.model, dtype="float32", num_kv_blocks=256, generation_config="none", seed=0)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    rollouts = Rollouts(llm, arguments.compare)
    with llm, TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            model_init_kwargs={"dtype": "float32"},
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=MAX_TOKENS,
            learning_rate=2e-3 if arguments.lora else 1e-4,
            lr_scheduler_type="constant",
            max_steps=arguments.steps,
            logging_steps=1,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = GRPOTrainer(
            arguments.model,
            reward_funcs=short_words,
            args=config,
            train_dataset=Dataset.from_list(rows),
            peft_config=lora if arguments.lora else None,
            rollout_func=rollouts,
        )
        trainer.train()

    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    print(f"The mean reward went from {mean(rewards[:3]):.2f} to {mean(rewards[-3:]):.2f}.")
    if rollouts.comparison is not None:
        print(rollouts.comparison)


if __name__ == "__main__":
    main()
