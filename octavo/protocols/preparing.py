"""From a body to the requests that it needs."""

from collections.abc import Callable
from typing import Any, TypeVar
from uuid import uuid4

from octavo.calls.catalog import Catalog
from octavo.calls.model import Model
from octavo.protocols.http.fields import Body

T = TypeVar("T")


async def prepare(
    catalog: Catalog, reply_type: Callable[..., T], body: Body, **options: Any
) -> tuple[T, Model]:
    name, model, adapter = await catalog.find(body.model)
    options |= {"model": name, "adapter": adapter, "key": uuid4().hex}
    body.default_logprobs_mode(model.logprobs_mode)
    model.check_room(body.num_prompts)
    builder = await model.request_builder()
    reply = await body.off_the_loop(lambda: reply_type(body, builder, **options))
    return reply, model
