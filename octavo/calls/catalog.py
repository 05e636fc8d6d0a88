"""What the names in requests refer to: models, and their adapters."""

from asyncio import to_thread
from collections.abc import Sequence
from typing import NamedTuple

from octavo.calls.errors import UnknownModelError
from octavo.calls.model import Model
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError


class Target(NamedTuple):
    name: str
    model: Model
    adapter: Adapter | None = None


class Catalog:
    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models

    async def find(self, name: str | None, param: str = "model") -> Target:
        """With only one model, the name may be left out."""
        if name is None:
            if len(self.models) != 1:
                raise InvalidRequestError(param, f"must be given; served here: {self._names()}")
            name = self.models[0].name
        for model in self.models:
            if model.name == name:
                return Target(name, model)
        for model in self.models:
            adapter = await to_thread(model.loras.find, name)
            if adapter is not None:
                return Target(name, model, adapter)
        problem = f"{name[:200]!r} is not served here; served here: {self._names()}"
        raise UnknownModelError(param, problem)

    def _names(self) -> str:
        return ", ".join(repr(model.name) for model in self.models)
