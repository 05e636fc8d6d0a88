"""The names by which clients ask for one model's adapters. Its methods may wait for Ray."""

from octavo.calls.lora import load_adapter
from octavo.cluster.config.options import ModelConfig
from octavo.engine.adapters import Adapter
from octavo.engine.errors import ConfigError, InvalidRequestError
from octavo.engine.limits import Limits
from octavo.replicas.serve.adapter_store import AdapterStore

# Prefixes of names in the store: from `lora_modules`, the HTTP routes, and gRPC's task ids.
_CONFIGURED = "configured/"
_LOADED = "loaded/"
_TASK = "task/"


class LoraRegistry:
    def __init__(self, config: ModelConfig, store: AdapterStore) -> None:
        self._store = store
        self._allows_loading = config.loads_adapters
        for name in set(store.names(_CONFIGURED)) - config.lora_modules.keys():
            store.remove(_CONFIGURED + name)  # left by an earlier configuration
        try:
            self._configured = {
                name: store.put(_CONFIGURED + name, load_adapter(path, name), name, pinned=True)
                for name, path in config.lora_modules.items()
            }
        except InvalidRequestError as error:
            raise ConfigError(f"lora_modules: {error}") from None

    def names(self) -> list[str]:
        loaded = self._store.names(_LOADED) if self._allows_loading else []
        return [*self._configured, *loaded]

    def find(self, name: str) -> Adapter | None:
        if name in self._configured or not self._allows_loading or not name.isprintable():
            return self._configured.get(name)
        return self._store.get(_LOADED + name)

    def load(self, name: str, path: str, limits: Limits) -> None:
        """Replaces an adapter that was loaded under the same name."""
        self.check_changeable(name)
        adapter = load_adapter(path, "lora_path", for_client=True)
        limits.check_adapter("lora_path", adapter)
        self._store.put(_LOADED + name, adapter, "lora_path", pinned=True)

    def unload(self, name: str) -> None:
        self.check_changeable(name)
        self._store.remove(_LOADED + name)

    def check_changeable(self, name: str) -> None:
        if not self._allows_loading:
            raise InvalidRequestError("lora_name", "cannot be changed: enable_lora_routes is off")
        if name in self._configured:
            raise InvalidRequestError(
                "lora_name", f"{name!r} is one of the configured lora_modules"
            )
        if not 0 < len(name) <= 256 or not name.isprintable():
            raise InvalidRequestError("lora_name", "must be 1 to 256 printable characters")

    def set_task(self, task_id: int, adapter: Adapter) -> Adapter:
        return self._store.put(f"{_TASK}{task_id}", adapter, "lora_weights")

    def task(self, task_id: int) -> Adapter:
        adapter = self._store.get(f"{_TASK}{task_id}")
        if adapter is None:
            raise InvalidRequestError(
                "lora_task_id", f"{task_id} is unknown or was evicted; send it with its weights"
            )
        return adapter
