"""Rank 0's end of a tensor-parallel group.

Rank 0 schedules, and sends each plan to the worker ranks. Every rank then runs the same step on its
own shard. Commands take the same link, so every rank sees them between the same two steps.
"""

import logging
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import torch

from octavo.engine.children import Owner
from octavo.engine.commands import Ping, RankInfo
from octavo.engine.config import EngineConfig
from octavo.engine.errors import EngineError
from octavo.engine.loading.source import fingerprint
from octavo.engine.models.description import ModelDescription
from octavo.engine.ranks.codec import encode
from octavo.engine.ranks.hosts import Hosts
from octavo.engine.ranks.messages import Message, RankStart
from octavo.engine.ranks.peers import LocalPeer, Peer, RemotePeer
from octavo.engine.ranks.rendezvous import Rendezvous
from octavo.engine.ranks.watchdog import Watchdog, group_failure
from octavo.engine.runtime.startup import choose_devices
from octavo.engine.step import StepPlan
from octavo.kernels.collectives import LOOPBACK, Group

logger = logging.getLogger("octavo")

_EXIT_WAIT_S = 1
_CLOSE_WAIT_S = 5


class WorkerRanks:
    """A worker rank answers its start and each command, or says why it failed."""

    def __init__(
        self, config: EngineConfig, description: ModelDescription, hosts: Hosts | None
    ) -> None:
        self.owner = Owner()
        self._config = config
        self._description = description
        self._hosts = hosts
        self._num_hosts = 1 if hosts is None else 1 + len(hosts.others)
        self._local_devices = choose_devices(config, self._num_hosts)
        self._rendezvous = Rendezvous()
        self._peers: list[Peer] = []
        self._group = Group()
        self._watchdog = Watchdog(
            self._peers,
            progress=lambda: self._group.num_collectives,
            on_entry=self._rendezvous.learn,
            on_loss=self._end_ranks,
        )
        self._original_threads = torch.get_num_threads()

    def start(self) -> Group:
        address = LOOPBACK if self._hosts is None else self._hosts.address
        own = RankStart(self._config, self._description, 0, self._num_hosts, address)
        local_size = len(self._local_devices)
        threads = max(1, self._original_threads // local_size)
        torch.set_num_threads(threads)
        for rank in range(1, local_size):
            self._add(LocalPeer(rank, threads), replace(own, rank=rank))
        if self._hosts is not None:
            self._start_remote_ranks(self._hosts, own)
        self._watchdog.start()
        self.answers(timeout=None)  # or a rank that died early would be waited for
        device = self._local_devices[0]
        self._group = self._rendezvous.join(own, device, self.announce, self._watchdog.check)
        self._watchdog.check()  # until now, it had no group to abort
        return self._group

    def finish_starting(self) -> None:
        self.announce(Ping())
        self.answers(timeout=None)
        timeout_s = self._config.stall_timeout_s
        self._watchdog.tighten(timeout_s)
        self._group.set_timeout(timeout_s + 60)  # the watchdog comes first, and knows the cause

    def deadline(self) -> AbstractContextManager[None]:
        """Inside, the ranks count as lost after `stall_timeout_s` without a further collective."""
        return self._watchdog.deadline()

    def send(self, plan: StepPlan) -> None:
        encoded = encode(plan)
        for peer in self._peers:
            peer.link.send(encoded)

    def announce(self, message: Message) -> None:
        encoded = encode(message)
        for peer in self._peers:
            with suppress(OSError):  # the watchdog then names the rank that is gone
                peer.link.send(encoded)

    def answers(self, timeout: float | None) -> list[RankInfo]:
        """Raises unless every worker rank answers."""
        answers: dict[int, RankInfo] = {}
        ranks = range(1, self._config.tensor_parallel_size)
        for _ in ranks:
            answer = self._watchdog.next_answer(timeout)
            if answer is None:
                late = next(rank for rank in ranks if rank not in answers)
                raise EngineError(f"rank {late} has not answered for {timeout:g} s")
            answers[answer.rank] = answer
        return [answers[rank] for rank in ranks]

    def explain(self, error: Exception) -> Exception:
        """What rank 0 sees is often just a closed connection. The watchdog may know the cause."""
        self._watchdog.join(_EXIT_WAIT_S)
        return self._watchdog.cause or group_failure(error)

    def close(self) -> None:
        if not self.owner.is_this_process:
            return
        give_up = time.monotonic() + _CLOSE_WAIT_S
        self._end_ranks()
        self._watchdog.join(_EXIT_WAIT_S)
        for peer in self._peers:
            peer.close(give_up - time.monotonic())
        if not self._group.wait_for_abort(give_up - time.monotonic()):
            logger.warning("warning: the ranks' communicator did not end, and keeps its memory")
        torch.set_num_threads(self._original_threads)

    def _start_remote_ranks(self, hosts: Hosts, own: RankStart) -> None:
        checkpoint = fingerprint(self._config.model)
        for host in hosts.others:
            config = replace(
                self._config,
                device=self._local_devices[0].type,  # "auto" could mean something else there
                cpu_memory_utilization=host.cpu_memory_utilization,
            )
            start = replace(own, config=config, address=host.address, fingerprint=checkpoint)
            for _ in self._local_devices:
                rank = 1 + len(self._peers)
                peer = RemotePeer(rank, host, hosts.silence_timeout_s)
                self._add(peer, replace(start, rank=rank))

    def _add(self, peer: Peer, start: RankStart) -> None:
        self._peers.append(peer)
        peer.link.send(encode(start))

    def _end_ranks(self) -> None:
        """Frees rank 0 wherever it waits: on a full link, in gloo, or for a GPU."""
        for peer in self._peers:
            peer.kill()
        self._group.abort()
