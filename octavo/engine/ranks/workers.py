"""The process of a worker rank. It is given its link to rank 0, on this machine or another."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

import torch

from octavo.engine.commands import RankInfo
from octavo.engine.errors import ConfigError
from octavo.engine.loading.source import fingerprint
from octavo.engine.ranks.codec import encode
from octavo.engine.ranks.commands import execute_on_rank
from octavo.engine.ranks.link import Link
from octavo.engine.ranks.messages import Message, RankFailure, RankStart, StoreEntry
from octavo.engine.ranks.rendezvous import Rendezvous
from octavo.engine.ranks.watchdog import HEARTBEAT_PERIOD_S
from octavo.engine.runtime.residency import Residency
from octavo.engine.runtime.startup import choose_devices, start_runner
from octavo.engine.step import StepPlan

Send = Callable[[Message], None]


def main(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0 to act on
    link = Link(socket.socket(fileno=descriptor))
    inbox: SimpleQueue[Any] = SimpleQueue()
    rendezvous = Rendezvous()
    sending = threading.Lock()

    def send(message: Message) -> None:
        with sending, suppress(OSError):  # if rank 0 has gone, `_receive` ends this process
            link.send(encode(message))

    threading.Thread(target=_receive, args=(link, inbox, rendezvous), daemon=True).start()
    threading.Thread(target=_send_heartbeats, args=(send,), daemon=True).start()
    try:
        _work(inbox, rendezvous, send)
    except Exception as error:
        send(RankFailure(str(error), bad_config=isinstance(error, ConfigError)))
        os._exit(1)  # at once: the other ranks are waiting for this one


def _work(inbox: SimpleQueue[Any], rendezvous: Rendezvous, send: Send) -> NoReturn:
    start: RankStart = inbox.get()
    config = start.config
    local_devices = choose_devices(config, start.num_hosts)
    is_remote = start.rank >= len(local_devices)
    if is_remote and config.load_format != "dummy":
        _check_checkpoint(config.model, start.fingerprint)
    device = local_devices[start.rank % len(local_devices)]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    send(RankInfo(start.rank, os.getpid()))

    group = rendezvous.join(start, device, publish=send)
    runner, limits = start_runner(config, start.description, group)
    residency = Residency(runner, config, limits.num_kv_blocks)
    while True:
        message = inbox.get()
        if isinstance(message, StepPlan):
            runner.launch(message)
        else:
            send(execute_on_rank(residency, message))


def _check_checkpoint(model: str, expected: str | None) -> None:
    """Shards of two checkpoints would give nonsense. One on the hub is held to its commit."""
    found = fingerprint(model)
    if found != expected:
        problem = "no checkpoint" if found is None else "another checkpoint than rank 0's"
        raise ConfigError(
            f"its machine has {problem} in {model}. Every machine needs the same files there"
        )


def _receive(link: Link, inbox: SimpleQueue[Any], rendezvous: Rendezvous) -> NoReturn:
    try:
        while True:
            message = link.receive()
            if isinstance(message, StoreEntry):
                rendezvous.learn(message)
            else:
                inbox.put(message)
    except OSError:
        os._exit(0)  # rank 0 has gone, however that happened: never outlive it
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _send_heartbeats(send: Send) -> NoReturn:
    """On a thread, so that a long step is no silence."""
    parent = os.getppid()
    while os.getppid() == parent:
        send(None)
        time.sleep(HEARTBEAT_PERIOD_S)
    os._exit(0)  # its launcher has gone, and with it the claim on this machine


if __name__ == "__main__":
    main(int(sys.argv[1]))
