"""How the ranks of a group tell each other where their collectives listen.

Each rank has a key-value store of its own, whose entries are copied over the links. torch's
`TCPStore` would open one more port, which no secret guards.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist

from octavo.engine.ranks.messages import RankStart, StoreEntry
from octavo.kernels.collectives import Group

_TIMEOUT = timedelta(minutes=30)
_POLL_S = 0.01


class Rendezvous:
    def __init__(self) -> None:
        self._store = dist.HashStore()
        self._store.set_timeout(_TIMEOUT)
        self._published: set[str] = set()

    def learn(self, entry: StoreEntry) -> None:
        """From any thread."""
        self._store.set(entry.key, entry.value)  # type: ignore[arg-type]

    def join(
        self,
        start: RankStart,
        device: torch.device,
        publish: Callable[[StoreEntry], None],
        check: Callable[[], None] = lambda: None,
    ) -> Group:
        """Returns once all ranks are connected, unless `check` raises meanwhile.

        Learned entries are published too, since worker ranks hear only from rank 0.
        """
        connected: Future[Group] = Future()

        def connect() -> None:
            try:
                connected.set_result(_connect(self._store, start, device))
            except Exception as error:
                connected.set_exception(error)

        # On a thread that can be left behind, since nothing interrupts it.
        connecting = threading.Thread(target=connect, daemon=True)
        connecting.start()
        is_waiting = True
        while is_waiting:
            check()
            connecting.join(_POLL_S)
            is_waiting = connecting.is_alive()
            for key in set(self._store.list_keys()) - self._published:
                self._published.add(key)
                publish(StoreEntry(key, self._store.get(key)))
        return connected.result()


def _connect(store: dist.Store, start: RankStart, device: torch.device) -> Group:
    return Group.connect(
        store,
        start.rank,
        start.config.tensor_parallel_size,
        device,
        ordered=start.config.batch_invariant,
        num_hosts=start.num_hosts,
        address=start.address,
    )
