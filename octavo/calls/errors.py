"""Why a cluster may not serve a request."""

from octavo.engine.errors import EngineError, InvalidRequestError, UnavailableError


class BodyError(ValueError):
    """A call cannot be read, and no one field is at fault."""


class UnknownModelError(InvalidRequestError):
    pass


class DrainingError(UnavailableError):
    def __init__(self, message: str = "this server is shutting down") -> None:
        super().__init__(message)


class NonRetryableError(UnavailableError):
    """Sending the request again would fail again, or cost more replicas."""


class NoReplicaError(UnavailableError):
    """No engine has taken the request, so it cannot have harmed one."""


class ReplicaLostError(UnavailableError):
    """The replica died or froze while it had the request."""


class RequestMovedError(EngineError):
    """It was taken back before its first token, since another replica can start it sooner."""

    def __init__(self, destination: str) -> None:
        super().__init__(f"the request moves to the replica {destination}")
        self.destination = destination


class OverloadedError(EngineError):
    """The queue is full."""

    def __init__(self, message: str, retry_after_s: int) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s
