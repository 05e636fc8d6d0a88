"""A served model, as the protocols see it. The gateway implements these interfaces."""

from collections.abc import AsyncIterable, Mapping
from typing import Protocol

from octavo.calls.async_loop import RunningCall
from octavo.calls.prompts import RequestBuilder
from octavo.engine.adapters import Adapter
from octavo.engine.commands import Pause, Resume, Sleep, Status, Wake
from octavo.engine.config import EngineConfig
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.sampling_params import LogprobsMode


class AdapterRegistry(Protocol):
    """One model's LoRA adapters, by name or by Triton's task id. Methods may block."""

    def names(self) -> list[str]: ...

    def find(self, name: str) -> Adapter | None: ...

    def check_changeable(self, name: str) -> None:
        """Raise unless a client may load or unload an adapter of this name."""

    def load(self, name: str, path: str, limits: Limits) -> None: ...

    def unload(self, name: str) -> None: ...

    def set_task(self, task_id: int, adapter: Adapter) -> Adapter: ...

    def task(self, task_id: int) -> Adapter: ...


class TrainerControl(Protocol):
    """Each change returns once every replica has made it. A `ConfigError` has changed none."""

    async def status(self) -> Status: ...

    async def change(self, command: Pause | Resume | Sleep | Wake) -> Status: ...

    async def reset_cache(self) -> None: ...

    async def update_from_disk(self, location: str, label: str) -> None: ...

    async def update_from_bytes(self, chunks: AsyncIterable[bytes], label: str) -> None:
        """They join to a safetensors file."""


class Model(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def loras(self) -> AdapterRegistry: ...

    @property
    def control(self) -> TrainerControl | None:
        """None without `enable_rl`."""

    @property
    def engine_config(self) -> EngineConfig: ...

    @property
    def logprobs_mode(self) -> LogprobsMode:
        """For HTTP requests that name none."""

    @property
    def is_available(self) -> bool:
        """Whether a request would be served now, or would start a replica."""

    async def max_model_len(self) -> int | None:
        """Never starts a replica, so it may be unknown."""

    async def request_builder(self) -> RequestBuilder:
        """May wait for a replica, since only an engine knows the model's limits."""

    def check_room(self, caller: str, num_requests: int) -> None:
        """Raise `OverloadedError` if the queue is full, and the caller has its share of it.

        Call this before tokenizing, so that a refusal is quick. `start` checks again.
        """

    def start(self, requests: list[Request], prompt_output: Mapping[str, int]) -> RunningCall:
        """Admit one caller's call and run it. `prompt_output` counts toward its `OutputCap`."""
