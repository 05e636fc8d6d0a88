"""What the engine is told about a call's priority, caller and session."""

from unittest.mock import patch

import pytest

MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": {"prompt": ["a", "b"], "max_tokens": 1},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/perplexity": {"prompt": "abc"},
    "/generate": {"prompt_token_ids": [5], "max_tokens": 1},
}


@pytest.fixture
def sent(guarded, http):
    """Posts a body, and returns what all its requests have in common."""

    def post(route="/v1/completions", headers=None, **fields):
        with patch.object(guarded.engine, "submit", wraps=guarded.engine.submit) as submit:
            response = http.post(route, json=BODIES[route] | fields, headers=headers)
        assert response.status_code == 200, response.text
        requests = [call.args[0] for call in submit.call_args_list]
        assert len({(each.priority, each.caller, each.session) for each in requests}) == 1
        return requests[0]

    return post


@pytest.mark.parametrize("route", BODIES)
def test_every_route_takes_them(sent, route):
    request = sent(route, priority=-3, user="ada", session_id="s")
    assert request.priority == -3
    assert request.caller == sent(user="ada").caller != sent(user="bob").caller
    assert request.session == sent(session_id="s").session != sent(session_id="t").session


def test_the_caller_is_the_user_or_else_the_session_or_else_the_call(sent):
    assert sent("/v1/messages", metadata={"user_id": "7"}).caller == sent(user=7).caller
    assert sent(session_id="s").caller == sent(prompt_cache_key="s").caller != sent(user="s").caller
    assert sent().caller != sent().caller
    assert sent(user="ada").session is None


def test_headers_override_the_body(sent):
    request = sent(
        headers={"X-Vllm-Priority": "9", "x-session-id": "s"}, priority=1, session_id="t"
    )
    assert (request.priority, request.session) == (9, sent(session_id="s").session)


@pytest.mark.parametrize("priority", [2**31, 0.5, True, "high"])
def test_a_priority_that_is_no_int32_is_refused(http, priority):
    body = BODIES["/v1/completions"]
    in_body = http.post("/v1/completions", json=body | {"priority": priority})
    in_header = http.post("/v1/completions", json=body, headers={"X-Vllm-Priority": str(priority)})
    assert (in_body.status_code, in_body.json()["error"]["param"]) == (400, "priority")
    assert (in_header.status_code, in_header.json()["error"]["param"]) == (400, "X-Vllm-Priority")
