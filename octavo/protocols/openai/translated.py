"""Routes that are a chat in other words."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from fastapi.exceptions import RequestValidationError
from pydantic import ConfigDict, ValidationError

from octavo.engine.errors import InvalidRequestError
from octavo.protocols.http.formats import Json
from octavo.protocols.http.origin import CallBody
from octavo.protocols.http.parsing import check_field
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.extra_fields import check_extra_fields

# A chat's fields that these routes have no place for, and the values at which they do nothing.
_ONLY_FOR_CHAT: dict[str, tuple[Any, ...]] = {
    "detokenize": (True,),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "messages": (),
    "n": (1,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "top_logprobs": (0,),
}


class TranslatedBody(CallBody, ABC):
    """Fields that it does not declare are a chat's, such as `seed`."""

    model_config = ConfigDict(extra="allow")
    own_names: ClassVar[Mapping[str, str]]  # of a chat's fields
    refused: ClassVar[Mapping[str, tuple[Any, ...]]]  # unless they have one of these values

    @property
    def needs_sandbox(self) -> bool:
        return True  # it is not known before the translation

    def as_chat(self) -> ChatBody:
        others = {k: v for k, v in (self.model_extra or {}).items() if v is not None}
        for name, neutral in {**_ONLY_FOR_CHAT, **self.refused}.items():
            if name in others and others.pop(name) not in neutral:
                raise InvalidRequestError(name, "is not supported on this route")

        own = {name: value for name, value in self._chat_fields().items() if value is not None}
        if isinstance(others.get("chat_template_kwargs"), dict):
            given = others.pop("chat_template_kwargs")
            own["chat_template_kwargs"] = own.get("chat_template_kwargs", {}) | given
        given_twice = own.keys() & others.keys()
        if given_twice:
            name = min(given_twice)
            raise InvalidRequestError(name, f"and {self.own_name(name)} exclude each other")

        check_field("messages", own["messages"])
        try:
            chat = ChatBody.model_validate(others | own)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field, *path = first["loc"]
            location = (self.own_name(str(field)), *path)
            raise RequestValidationError([{**first, "loc": location}]) from None
        check_extra_fields(chat)
        return chat

    def own_name(self, param: str) -> str:
        return param if param in (self.model_extra or {}) else self.own_names.get(param, param)

    @abstractmethod
    def _chat_fields(self) -> Json:
        """What its own fields come to. None stands for a field that is not set."""


def unsupported(param: str, item: Any, known: Mapping[str, str]) -> InvalidRequestError:
    """`known` says what an item of each supported type needs."""
    kind = item.get("type") if isinstance(item, dict) else type(item).__name__
    if isinstance(kind, str) and kind in known:
        return InvalidRequestError(param, f"has a {kind} that needs {known[kind]}")
    problem = f"has the type {kind!r:.60}, which is not supported; these are: {', '.join(known)}"
    return InvalidRequestError(param, problem)


def joined_text(content: Any, text_of_part: Callable[[Any], str]) -> str:
    """`content` is text, one part or a list of them."""
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    return "\n".join(map(text_of_part, parts))
