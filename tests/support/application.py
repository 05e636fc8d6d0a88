"""What an application does through the official client. Each check runs on any server."""

import json
from typing import Literal

import jsonschema
import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

ASK = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


def _options(model, **more):
    # The template shows only the tools' names. A tiny context could not hold their definitions.
    template = "{{ (tools or ()) | join(attribute='function.name') }}{{ messages[0].content }}"
    common = {"model": model, "messages": ASK, "seed": 1, "max_completion_tokens": 60}
    return common | {"extra_body": {"chat_template": template}} | more


def _tool_options(model, choice):
    tools = [openai.pydantic_function_tool(Pet, name=name) for name in ("buy", "sell")]
    return _options(
        model, tools=tools, tool_choice=choice, parallel_tool_calls=False, max_completion_tokens=80
    )


def check_sync(client, model):
    chat = client.chat.completions
    assert client.models.retrieve(model).id == model
    Completion.model_validate(
        client.completions.create(model=model, prompt=["a", "b"], n=2, logprobs=1).to_dict()
    )

    parsed = chat.parse(**_options(model, response_format=Pet)).choices[0].message.parsed
    with chat.stream(**_options(model, response_format=Pet, logprobs=True)) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Pet)

    for choice in ("required", {"type": "function", "function": {"name": "sell"}}):
        options = _tool_options(model, choice)
        [whole] = ChatCompletion.model_validate(chat.create(**options).to_dict()).choices
        [call] = whole.message.tool_calls
        assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
        jsonschema.validate(json.loads(call.function.arguments), Pet.model_json_schema())
        with chat.stream(**options) as stream:
            for event in stream:
                if event.type == "chunk":
                    ChatCompletionChunk.model_validate(event.chunk.to_dict())
            [streamed] = stream.get_final_completion().choices[0].message.tool_calls
        assert streamed.function.name == call.function.name
        assert streamed.function.parsed_arguments == Pet.model_validate_json(
            call.function.arguments
        )
    assert call.function.name == "sell"

    history = [*ASK, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
    assert (
        chat.create(model=model, messages=history, max_tokens=2).choices[0].message.tool_calls
        is None
    )


async def check_async(client, model):
    chat = client.chat.completions
    reply = await chat.parse(**_options(model, response_format=Pet, n=2))
    assert [type(choice.message.parsed) for choice in reply.choices] == [Pet, Pet]
    async with chat.stream(**_tool_options(model, "required")) as stream:
        [call] = (await stream.get_final_completion()).choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Pet)
