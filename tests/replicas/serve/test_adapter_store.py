import pytest

from octavo import InvalidRequestError
from octavo.engine.adapters import Adapter
from octavo.replicas.serve.adapter_store import AdapterStore


def test_the_store_is_bounded_and_keeps_what_is_pinned(monkeypatch):
    monkeypatch.setattr("octavo.replicas.serve.adapter_store._PIECE_BYTES", 50)
    a, b, c, d = (Adapter.of({"p": ([[x]], [[x]])}, "test") for x in range(4))  # 8 bytes each
    store = AdapterStore(storage := {}, max_bytes=24)
    store.put("pinned", a, "test", pinned=True)
    for name, adapter in {"b": b, "c": c}.items():
        store.put(name, adapter, "test")
    store.get("b")
    store.put("d", d, "test", pinned=True)

    assert store.names("") == ["b", "d", "pinned"]
    assert store.with_weights(store.get("d")).weights["p"][0].item() == 3
    with pytest.raises(InvalidRequestError, match="evicted"):
        store.with_weights(c)
    store.put("c", c, "test", pinned=True)
    with pytest.raises(InvalidRequestError, match="does not fit"):
        store.put("b", b, "test")
    assert len([key for key in storage if key.endswith("/0")]) == 3


def test_replaced_weights_stay_for_the_requests_on_their_way():
    old, new = (Adapter.of({"p": ([[x]], [[x]])}, "test") for x in range(2))
    store = AdapterStore({}, max_bytes=16)
    admitted = store.put("a", old, "test", pinned=True)
    store.put("a", new, "test", pinned=True)
    assert (store.get("a").digest, store.with_weights(admitted).digest) == (new.digest, old.digest)
