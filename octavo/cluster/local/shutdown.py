"""Drains a running application from outside, before its Ray is stopped."""

import asyncio
import time
from pathlib import Path

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

_POLL_S = 0.05
_QUIET_POLLS = 10  # a gateway with more to send refills an empty socket well within these
_LISTENING = "0A"  # a socket's state in /proc/net/tcp


def drain_gateways(application: str) -> float:
    """Returns once no call is running, with what is left of the drain period."""

    async def drain_all() -> list[object]:
        drains = serve.get_app_handle(application).broadcast("drain")
        return await drains.results_async(return_exceptions=True)

    try:
        results = asyncio.run(drain_all())  # the blocking form waits on threads, deaf to signals
    except (RayError, RayServeException):  # a gateway that is gone has no calls
        return 0
    times_left_s = [result for result in results if isinstance(result, float)]
    return max(times_left_s, default=0)


def wait_until_sent(port: int, timeout_s: float) -> None:
    """A gateway holds the last of what slow clients have not read yet. Stopping Ray loses it."""
    deadline = time.monotonic() + timeout_s
    num_quiet = 0
    while num_quiet < _QUIET_POLLS:
        if not _has_unsent_bytes(port):
            num_quiet += 1
        elif time.monotonic() < deadline:
            num_quiet = 0
        else:
            return
        time.sleep(_POLL_S)


def _has_unsent_bytes(port: int) -> bool:
    """Whether any connection to this local port has bytes that its client has not acknowledged."""
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local_address, _, state, queues, *_ = line.split()
            unsent = int(queues.partition(":")[0], 16)
            if unsent and state != _LISTENING and local_address.endswith(f":{port:04X}"):
                return True
    return False
