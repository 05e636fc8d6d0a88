"""How replies name the weights of each token."""

from octavo.engine.request import Delta
from octavo.engine.versions import VersionHistory
from octavo.protocols.http.formats import Json


def version_fields(history: VersionHistory, delta: Delta) -> Json:
    """Adds the delta to its sample's history. Only the reply to the last one has the spans."""
    history.add(delta)
    return {} if delta.finish_reason is None else {"weight_versions": history.spans()}
