"""The machines of a group that spans several, as plain data. Each runs equally many ranks."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class RemoteHost:
    """Where a `Launcher` waits for rank 0."""

    address: str
    port: int
    secret: bytes = field(repr=False)
    cpu_memory_utilization: float  # engines may share that machine differently from the first


@dataclass(frozen=True, slots=True)
class Hosts:
    address: str  # of rank 0's machine, as the others reach it
    others: list[RemoteHost]  # in the order of their ranks
    silence_timeout_s: float  # after which a machine counts as lost
