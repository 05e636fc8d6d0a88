"""The engine's own process, so that text and HTTP never hold its interpreter lock.

It is given a socket. The first message in is an `EngineConfig` and a tokenizer for grammars, and
the first out a `Heartbeat`. Then checked `Request`s and `Abort`s come in, and one `StepReport` per
step goes out. Heartbeats go on between steps, busy or idle, so silence means that the engine or one
of its ranks is stuck.
"""

import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from octavo.engine.adapters import AdapterCache
from octavo.engine.errors import ConfigError
from octavo.replicas.process.dispatcher import Dispatcher
from octavo.replicas.process.heartbeat import HEARTBEAT_PERIOD_S, Heartbeat
from octavo.replicas.process.wire import Channel, Failure, StepReport


def main(descriptor: int) -> None:
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # not in the terminal's group, but it may log
    channel = Channel(socket.socket(fileno=descriptor))
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(channel, inbox), daemon=True).start()
    try:
        _serve(channel, inbox)
    except ConfigError as error:
        channel.send(Failure(str(error), bad_config=True))
    except ConnectionError:
        pass  # the parent has gone
    except Exception as error:
        traceback.print_exc()  # first: the parent ends this process once it has the message
        channel.send(Failure(f"the engine failed: {error!r}", bad_config=False))


def _receive(channel: Channel, inbox: SimpleQueue[Any]) -> None:
    try:
        for message in channel:
            inbox.put(message)
    finally:
        # The parent has gone, however that happened. No rank may outlive it, not even a frozen one.
        os.killpg(os.getpid(), signal.SIGKILL)


def _serve(channel: Channel, inbox: SimpleQueue[Any]) -> NoReturn:
    gc.disable()  # collections during these imports would only slow the start
    from octavo.engine.engine import Engine  # slow, so the parent is being watched by now

    gc.freeze()
    gc.enable()
    config, tokenizer_json = inbox.get()
    engine = Engine(config)
    scheduler = engine.scheduler
    dispatcher = Dispatcher(scheduler, AdapterCache(config.max_lora_bytes), inbox.put)
    if tokenizer_json:
        dispatcher.index(tokenizer_json, engine.limits)
    gc.freeze()  # a full collection need not walk torch's modules in the middle of a step
    next_heartbeat = 0.0
    while True:
        if time.monotonic() >= next_heartbeat:
            if not scheduler.has_work:
                engine.check_ranks()
            on_cpu, queued = engine.runner.device.type == "cpu", scheduler.queued_tokens()
            bloom_filter = scheduler.bloom_filter()
            channel.send(Heartbeat(engine.limits, on_cpu, scheduler.stats(), queued, bloom_filter))
            next_heartbeat = time.monotonic() + HEARTBEAT_PERIOD_S
        try:
            messages = [] if scheduler.has_work else [inbox.get(timeout=HEARTBEAT_PERIOD_S)]
        except Empty:
            continue
        messages += [inbox.get() for _ in range(inbox.qsize())]
        failures = [delta for message in messages if (delta := dispatcher.take(message))]
        channel.send(StepReport(failures + engine.step(), scheduler.stats()))


if __name__ == "__main__":
    main(int(sys.argv[1]))
