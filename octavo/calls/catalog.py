"""What the names in requests refer to: models, and their adapters."""

from asyncio import to_thread
from typing import NamedTuple

from octavo.calls.errors import UnknownModelError
from octavo.cluster.gateway.served_model import ServedModel
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError


class Target(NamedTuple):
    name: str
    model: ServedModel
    adapter: Adapter | None = None


class Catalog:
    def __init__(self, models: list[ServedModel]) -> None:
        self.models = models

    async def find(self, name: str | None, param: str = "model") -> Target:
        """With only one model, the name may be left out."""
        for model in self.models:
            if name == model.name or (name is None and len(self.models) == 1):
                return Target(model.name, model)
        served = ", ".join(repr(model.name) for model in self.models)
        if name is None:
            raise InvalidRequestError(param, f"must be given; served here: {served}")
        for model in self.models:
            if adapter := await to_thread(model.loras.find, name):
                return Target(name, model, adapter)
        raise UnknownModelError(param, f"{name[:200]!r} is not served here; served here: {served}")
