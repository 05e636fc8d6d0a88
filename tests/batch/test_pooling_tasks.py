import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from octavo import LLM, ConfigError, PoolingParams
from octavo.batch.config import StageConfig
from octavo.batch.worker import Worker
from tests.support.forking import forked_children

RAW = PoolingParams(use_activation=False)


@pytest.fixture
def worker(request, pooling_model):
    config = StageConfig(
        model=pooling_model(*request.param, num_labels=1), engine={"device": "cpu"}
    )
    with forked_children():
        worker = Worker(config, config.engine_config())
    worker.llm = LLM(config.model, device="cpu")
    yield worker
    worker._client.close()


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("worker", [("bert", "body")], indirect=True)
def test_embeddings_from_a_table_and_from_openais_format(batch, worker):
    Path("in.csv").write_text(f"text,truncate_prompt_tokens\na cat,\n{'b ' * 99},\nc d e,3\n")
    flags = ["--task", "embed", "--column", "text"]
    assert batch("in.csv", "out.parquet", *flags)["errors"] == 1
    assert batch("in.csv", "cut.jsonl", *flags, "--truncate-prompt-tokens", "-1")["errors"] == 0

    wanted = [each.outputs.embedding for each in worker.llm.embed(["a cat", "c"], use_tqdm=False)]
    assert pq.read_table("out.parquet")["embedding"].to_pylist() == [wanted[0], None, wanted[1]]
    with pytest.raises(ConfigError, match="pooling was not set"):
        batch("in.csv", "out.parquet", *flags, "--no-use-activation")
    with pytest.raises(ConfigError, match="temperature is for generating"):
        batch("in.csv", "other.jsonl", *flags, "--temperature", "0")

    row = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": ["a cat", "c"]}}
    Path("in.jsonl").write_text(json.dumps(row))
    batch("in.jsonl", "out.jsonl")
    [result] = rows_of("out.jsonl")
    assert [entry["embedding"] for entry in result["response"]["body"]["data"]] == wanted


@pytest.mark.parametrize("worker", [("llama", "sequence")], indirect=True)
def test_rewards_and_relevance(batch, worker):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": messages, "label": "mine"}))
    batch("chats.jsonl", "rewards.jsonl", "--task", "classify", "--no-use-activation")
    [row] = rows_of("rewards.jsonl")
    [wanted] = worker.llm.classify({"messages": messages}, RAW, use_tqdm=False)
    assert (row["probs"], row["predicted_label"]) == (wanted.outputs.probs, "LABEL_0")
    assert row["label"] == "mine"

    Path("pairs.csv").write_text("Query,Document\ncat,dog\ncat,\n")
    batch("pairs.csv", "scores.jsonl", "--task", "rerank", "--column", "query")
    scored, refused = rows_of("scores.jsonl")
    [wanted] = worker.llm.score("cat", "dog", use_tqdm=False)
    assert (scored["relevance_score"], refused["error"]["param"]) == (
        wanted.outputs.score,
        "document",
    )
