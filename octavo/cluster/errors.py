"""Why a cluster may not serve a request. With each of them, trying again may work."""

from octavo.engine.errors import EngineError


class UnavailableError(EngineError):
    pass


class NoReplicaError(UnavailableError):
    """No engine has taken the request, so it cannot have harmed one."""


class ReplicaLostError(UnavailableError):
    """The replica died or froze while it had the request."""


class OverloadedError(EngineError):
    """The queue is full."""
