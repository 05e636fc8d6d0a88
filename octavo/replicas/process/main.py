"""The engine's own process, so that text and HTTP never hold its interpreter lock.

It is given a socket, on which a `Start` comes first. Then checked `Request`s, `Abort`s and
`Control`s come in, and one `StepReport` per step goes out. Heartbeats go on between steps, busy or
idle, so silence means that the engine or one of its ranks is stuck.
"""

import gc
import os
import signal
import socket
import sys
import threading
import traceback
from queue import SimpleQueue
from typing import Any, NoReturn

from octavo.engine.errors import ConfigError
from octavo.replicas.process.channel import Channel
from octavo.replicas.process.messages import Failure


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
    gc.disable()  # collections during this import would only slow the start
    from octavo.replicas.process.loop import EngineLoop  # slow, so the parent is watched by now

    gc.freeze()
    gc.enable()
    loop = EngineLoop(inbox.get(), channel, inbox)
    gc.freeze()  # a full collection need not walk torch's modules in the middle of a step
    loop.run()


if __name__ == "__main__":
    main(int(sys.argv[1]))
