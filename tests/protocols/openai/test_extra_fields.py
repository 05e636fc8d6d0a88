import pytest

from octavo import InvalidRequestError
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.extra_fields import check_extra_fields
from octavo.protocols.openai.schemas import CompletionBody, GenerateBody

COMPLETION = CompletionBody, {"prompt": "a"}
CHAT = ChatBody, {"messages": [{"role": "user", "content": "a"}]}
GENERATE = GenerateBody, {"prompt": "a"}


def check(route, **fields):
    schema, required = route
    check_extra_fields(schema.model_validate(required | fields))


@pytest.mark.parametrize(
    ("route", "name"),
    [
        (COMPLETION, "tools"),
        (COMPLETION, "prompt_token_ids"),
        (CHAT, "echo"),
        (CHAT, "prompt_embedding_table"),
        (GENERATE, "messages"),
        (GENERATE, "echo"),
    ],
)
def test_another_routes_field_is_refused_unless_it_is_off(route, name):
    with pytest.raises(InvalidRequestError, match=f"^{name} is not supported on this route$"):
        check(route, **{name: True})
    check(route, **{name: False})
    check(route, **{name: None})
