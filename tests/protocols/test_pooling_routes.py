"""Every way to pool gives `LLM`'s numbers."""

import asyncio
import base64

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from octavo import LLM, AsyncLLM, PoolingParams
from tests.support.forking import forked_children
from tests.support.fuzzing import assert_no_server_error, statuses_of_examples
from tests.support.local_server import http_for, local_server

TEXTS = ["a cat", "the dog sat on it", "b"]
POOLING_PATHS = "embeddings|classify|pooling|score|rerank"


def served(folder):
    with local_server(folder, {"max_output_bytes": 10**6}) as client, http_for(client) as http:
        client.http = http
        client.llm = LLM(folder, device="cpu")
        yield client


@pytest.fixture(scope="module")
def embedder(pooling_model):
    yield from served(pooling_model("bert", "body"))


@pytest.fixture(scope="module")
def reward(pooling_model):
    yield from served(pooling_model("llama", "sequence", num_labels=1))


def post(client, route, **body):
    return client.http.post(route, json=body).json()


def test_embeddings_through_the_client(embedder):
    results = embedder.llm.embed(TEXTS, use_tqdm=False)
    wanted = [result.outputs.embedding for result in results]
    token_ids = [result.prompt_token_ids for result in results]
    for options in ({"input": TEXTS}, {"input": token_ids, "encoding_format": "float"}):
        reply = embedder.embeddings.create(model="m", **options)
        CreateEmbeddingResponse.model_validate(reply.to_dict())
        assert [entry.embedding for entry in reply.data] == wanted
        assert (reply.usage.total_tokens, reply.weight_version) == (
            sum(map(len, token_ids)),
            "default",
        )


def test_pooling_per_token(embedder):
    [result] = embedder.llm.encode("a cat", pooling_task="token_embed", use_tqdm=False)
    body = {"input": "a cat", "task": "token_embed"}
    [plain] = post(embedder, "/pooling", **body)["data"]
    [packed] = post(embedder, "/pooling", encoding_format="base64", **body)["data"]
    assert plain["data"] == result.outputs.data.tolist()
    assert base64.b64decode(packed["data"]) == result.outputs.data.tobytes()


@pytest.mark.parametrize("name", ["embedder", "reward"])
def test_score_and_rerank(request, name):
    client = request.getfixturevalue(name)
    wanted = [result.outputs.score for result in client.llm.score("cat", TEXTS, use_tqdm=False)]
    for route, body in [
        ("/score", {"queries": "cat", "documents": TEXTS}),
        ("/v1/score", {"text_1": ["cat"] * 3, "text_2": TEXTS}),
    ]:
        assert [entry["score"] for entry in post(client, route, **body)["data"]] == wanted

    best = [
        {"index": index, "document": {"text": TEXTS[index]}, "relevance_score": wanted[index]}
        for index in np.argsort(wanted)[:0:-1]
    ]
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        assert post(client, route, query="cat", documents=TEXTS, top_n=2)["results"] == best


def test_rewards_of_finished_conversations(reward):
    ask = {"role": "user", "content": "What is six times seven?"}
    chats = [[ask, {"role": "assistant", "content": answer}] for answer in ("42", "no")]
    reply = post(reward, "/classify", messages=chats, use_activation=False)

    raw = PoolingParams(use_activation=False)
    results = reward.llm.classify([{"messages": chat} for chat in chats], raw, use_tqdm=False)
    assert reward.llm.get_tokenizer().decode(results[0].prompt_token_ids).endswith("42\n")
    assert reply["data"] == [
        {"index": index, "label": "LABEL_0", "probs": result.outputs.probs, "num_classes": 1}
        for index, result in enumerate(results)
    ]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 40


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/v1/embeddings", {}, "input"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": ["a", "b " * 99]}, "input"),
        ("/v1/embeddings", {"input": [999]}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 8}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 99}, "truncate_prompt_tokens"),
        ("/pooling", {"input": ["a " * 60] * 99, "task": "token_embed"}, "input"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "chat_template": "b"}, "chat_template"),
        ("/classify", {"input": "a"}, "model"),
        ("/score", {"queries": ["a", "b"], "documents": TEXTS}, "queries"),
        ("/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/completions", {"prompt": "a"}, "model"),
        ("/v1/responses", {"input": "a"}, "model"),
    ],
)
def test_bad_input_is_refused_by_name(embedder, route, body, param):
    response = embedder.http.post(route, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


async def test_async_llm(embedder):
    with forked_children():
        llm = AsyncLLM(embedder.llm.config.model, device="cpu")
    with llm:
        embedded, scored, encoded = await asyncio.gather(
            llm.embed(TEXTS), llm.score("cat", TEXTS), llm.encode(TEXTS)
        )
        [streamed] = [each async for each in llm.encode(TEXTS[0], PoolingParams(), "mine")]

    wanted = [result.outputs for result in embedder.llm.embed(TEXTS, use_tqdm=False)]
    assert [result.outputs for result in embedded] == wanted
    assert [result.outputs.data.tolist() for result in encoded] == [x.embedding for x in wanted]
    assert (streamed.request_id, streamed.outputs.data.tolist()) == ("mine", wanted[0].embedding)
    assert scored[0].outputs == embedder.llm.score("cat", TEXTS[0], use_tqdm=False)[0].outputs


def test_the_examples_in_docs_work(embedder, reward):
    statuses = statuses_of_examples(embedder.http, POOLING_PATHS)
    assert [path for path, status in statuses.items() if status != 200] == ["/classify"]
    assert statuses_of_examples(reward.http, "classify") == {"/classify": 200}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["embedder", "reward"])
def test_schemathesis_finds_no_server_error(request, tmp_path, name):
    assert_no_server_error(
        request.getfixturevalue(name).http,
        tmp_path,
        "^/(v1/embeddings|classify|pooling|score|rerank)",
    )
