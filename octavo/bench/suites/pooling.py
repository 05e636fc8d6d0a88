"""Embeddings and rerankers against sentence-transformers, and rewards against transformers."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers

from octavo.api.llm import LLM
from octavo.bench.timing import seconds_of
from octavo.bench.workloads import DECODER, random_tokens
from octavo.calls.pooling_outputs import PoolingParams

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_NUM_TEXTS = 1000
_MEDIAN_TOKENS = (33, 12)
_BATCH_SIZES = (32, 8, 16, 64)  # the first is the default of sentence-transformers
_PROMPT_TOKENS = 400
_NUM_CANDIDATES = 8
_CANDIDATE_TOKENS = (32, 64, 128)


def pooling(repeats: int = 3, seed: int = 0) -> Iterator[str]:
    from sentence_transformers import CrossEncoder, SentenceTransformer  # an optional dependency

    rng = Random(seed)
    with LLM(_EMBEDDER, device="cpu") as llm:
        peer = SentenceTransformer(_EMBEDDER, device="cpu")
        by_median = {length: _texts(rng, llm.get_tokenizer(), length) for length in _MEDIAN_TOKENS}
        for length, texts in by_median.items():
            encode = partial(peer.encode, texts)
            baselines = {size: partial(encode, batch_size=size) for size in _BATCH_SIZES}
            name = f"{len(texts):,} texts around {length} tokens"
            yield _compare(name, partial(_embed, llm, texts), baselines, repeats)

    texts = by_median[_MEDIAN_TOKENS[0]]
    with LLM(_RERANKER, device="cpu") as llm:
        query = "what is the capital of france"
        pairs = [(query, text) for text in texts]
        predict = partial(CrossEncoder(_RERANKER, device="cpu").predict, pairs)
        baselines = {size: partial(predict, batch_size=size) for size in _BATCH_SIZES}
        yield _compare(
            f"{len(pairs):,} pairs", partial(_score, llm, query, texts), baselines, repeats
        )
    yield from _rewards(rng, repeats)


def _rewards(rng: Random, repeats: int) -> Iterator[str]:
    """A chat model's body with a random head, which costs what a trained one does."""
    torch.manual_seed(0)
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(
        DECODER, num_labels=1, dtype="float32"
    )
    with TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        llm = LLM(folder, device="cpu", skip_tokenizer_init=True)
    with llm:
        for length in _CANDIDATE_TOKENS:
            prompt = random_tokens(rng, _PROMPT_TOKENS)
            inputs = [prompt + random_tokens(rng, length) for _ in range(_NUM_CANDIDATES)]
            baselines = {size: partial(_peer_rewards, peer, inputs, size) for size in (8, 1)}
            name = f"{_NUM_CANDIDATES} candidates of {length} tokens after {_PROMPT_TOKENS}"
            yield _compare(name, partial(_reward, llm, inputs), baselines, repeats)


def _compare(name: str, ours: Callable[[], Any], baselines: dict[int, Any], repeats: int) -> str:
    """`baselines` are by batch size, the default first. Each runs once to find the best."""
    default = next(iter(baselines))
    best = min(baselines, key=lambda size: seconds_of(baselines[size]))
    gap = np.abs(np.array(ours()) - baselines[best]()).max()

    sizes = list(dict.fromkeys([default, best]))
    runs = [ours, *(baselines[size] for size in sizes)]
    times = [list(map(seconds_of, runs)) for _ in range(repeats)]
    own, *others = map(median, zip(*times, strict=True))
    against = ", and ".join(
        f"{seconds:.2f} s in batches of {size} ({seconds / own:.2f}x)"
        for size, seconds in zip(sizes, others, strict=True)
    )
    return f"{name}: {own:.2f} s, against {against}; results differ by at most {gap:.1e}"


def _texts(rng: Random, tokenizer: Any, length: int) -> list[str]:
    """From a word to a paragraph: log-normal around `length` tokens, and at most 250."""
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    lengths = [min(int(length * rng.lognormvariate(0, 0.9)) + 1, 250) for _ in range(_NUM_TEXTS)]
    return [" ".join(rng.choices(words, k=count)) for count in lengths]


def _embed(llm: LLM, texts: list[str]) -> list[list[float]]:
    return [result.outputs.embedding for result in llm.embed(texts, use_tqdm=False)]


def _score(llm: LLM, query: str, texts: list[str]) -> list[float]:
    return [result.outputs.score for result in llm.score(query, texts, use_tqdm=False)]


def _reward(llm: LLM, inputs: list[list[int]]) -> list[list[float]]:
    llm.reset_prefix_cache()
    results = llm.classify(inputs, PoolingParams(use_activation=False), use_tqdm=False)
    return [result.outputs.probs for result in results]


@torch.inference_mode()
def _peer_rewards(peer: Any, inputs: list[list[int]], batch_size: int) -> np.ndarray:
    batches = torch.tensor(inputs).split(batch_size)
    return torch.cat([peer(batch).logits for batch in batches]).numpy()
