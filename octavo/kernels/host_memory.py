"""How much memory this process may still take, on a host or in a container."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def free_host_memory() -> int:
    free = psutil.virtual_memory().available
    # In a container, the machine's figure is not ours. Without a limit, the file says "max".
    with suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, limit - int(usage["anon"]) - int(usage["shmem"]))
    return free
