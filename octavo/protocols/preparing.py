"""From a body to the requests that it needs."""

from collections.abc import Callable
from typing import Any, TypeVar
from uuid import uuid4

from octavo.calls.catalog import Catalog
from octavo.calls.model import Model
from octavo.protocols.http.origin import CallBody
from octavo.protocols.http.sending import Renderer

T = TypeVar("T", bound=Renderer)


async def prepare(
    catalog: Catalog, reply_type: Callable[..., T], body: CallBody, **options: Any
) -> tuple[T, Model]:
    name, model, adapter = await catalog.find(body.model)
    options |= {"model": name, "adapter": adapter, "key": uuid4().hex}
    body.default_logprobs_mode(model.logprobs_mode)
    origin = body.origin()
    model.check_room(origin.caller, body.num_prompts)
    builder = await model.request_builder()
    reply = await body.off_the_loop(lambda: reply_type(body, builder, **options))
    origin.mark(reply.requests)
    return reply, model
