"""Why a cluster may not serve a request."""

from octavo.engine.errors import EngineError, InvalidRequestError


class UnknownModelError(InvalidRequestError):
    pass


class UnavailableError(EngineError):
    pass


class NoReplicaError(UnavailableError):
    """No engine has taken the request, so it cannot have harmed one."""


class ReplicaLostError(UnavailableError):
    """The replica died or froze while it had the request."""


class OverloadedError(EngineError):
    """The queue is full."""
