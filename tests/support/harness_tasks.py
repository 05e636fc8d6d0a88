"""Small local tasks for lm-evaluation-harness, made up from a seed.

As a program, it writes them to a folder: python tests/support/harness_tasks.py FOLDER NUM_DOCS
"""

import json
import sys
from pathlib import Path
from random import Random

_ANIMALS = ["the cat", "a grey heron", "my old dog", "the red fox", "one small mouse", "our horse"]
_PLACES = ["on the mat", "under the bridge", "near the barn", "in the garden", "behind the mill"]


def write_tasks(folder, num_docs, shots=5):
    rng = Random(0)

    def question():
        facts = list(zip(rng.sample(_ANIMALS, 3), rng.sample(_PLACES, 4), strict=False))
        story = " ".join(f"Yesterday {animal} slept {place}." for animal, place in facts)
        animal, place = rng.choice(facts)
        choices = sorted([place, *rng.sample([p for p in _PLACES if p != place], 3)])
        text = f"{story}\nQuestion: Where did {animal} sleep?\nAnswer:"
        return {"text": text, "choices": choices, "label": choices.index(place), "answer": place}

    splits = {
        "train": [question() for _ in range(shots)],
        "test": [question() for _ in range(num_docs)],
        "long": [{"text": " ".join(question()["text"] for _ in range(n))} for n in (1, 4, 25)],
    }
    for name, rows in splits.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {name: str(folder / f"{name}.jsonl") for name in splits}
    cache = {"cache_dir": str(folder / "cache")}
    questions = {
        "dataset_kwargs": {
            "data_files": {name: files[name] for name in ("train", "test")},
            **cache,
        },
        "doc_to_text": "text",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},  # the same shots each time, as in MMLU
    }
    tasks = {
        "choose": questions
        | {
            "output_type": "multiple_choice",
            "num_fewshot": shots,
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc"}],
        },
        "answer": questions
        | {
            "output_type": "generate_until",
            "num_fewshot": 1,
            "doc_to_target": "answer",
            "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 40},
            "metric_list": [{"metric": "exact_match"}],
        },
        "rolling": {
            "dataset_kwargs": {"data_files": {"test": files["long"]}, **cache},
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "metric_list": [{"metric": "bits_per_byte"}],
        },
    }
    for name, task in tasks.items():
        common = {"task": name, "dataset_path": "json", "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(common | task))  # JSON is YAML
    return list(tasks)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    write_tasks(Path(sys.argv[1]).resolve(), int(sys.argv[2]))
