import json
import pickle
import struct
from dataclasses import fields, is_dataclass

import numpy as np
import pytest

from octavo import SamplingParams
from octavo.engine.adapters import Adapter
from octavo.engine.commands import UpdateWeights
from octavo.engine.pooling import Readout
from octavo.engine.ranks.codec import decode, encode
from octavo.engine.ranks.messages import StoreEntry
from octavo.engine.request import Request
from octavo.engine.staged_weights import SharedWeights
from octavo.engine.step import RowSetup, SlotCopy, Span, Spans, StepPlan
from octavo.engine.versions import FIRST_VERSION


def plan_of(*requests):
    pair = np.ones((2, 3), np.float32), np.ones((5, 2), np.float32)
    return StepPlan(
        Spans.of([Span(0, 0, 3), Span(1, 7, 8, samples=1)]),  # its columns are not contiguous
        [
            RowSetup(row, request, 2**64, list(range(100)), frozenset({1, 2}), [[4], []])
            for row, request in enumerate(requests)
        ],
        table_updates=[(0, 1, 2, 3)],
        masks=[np.zeros((0, 4), np.uint8), np.eye(3, dtype=np.uint8)],
        slot_copies=[SlotCopy(0, 1, 2, 3)],
        block_copies={5: 6},
        adapters={0: Adapter.of({"h.0.mlp": pair}, "adapter")},
    )


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if is_dataclass(expected):
        for field in fields(expected):
            assert_same(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.writeable  # or torch would warn
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def test_messages_keep_their_values_and_types():
    request = Request(
        "a",
        [2**40] * 100,
        SamplingParams(stop="\ud800", logit_bias={7: -0.1}, structured_outputs={"regex": "a+"}),
        seed=-(2**63),
        resumed={1: [True] * 100},
        prompt_table=np.array([[np.inf, 0.1]], np.float32),
        stop_pieces={3: b"\xff"},
        readout=Readout(0, 4),
    )
    update = UpdateWeights(SharedWeights("/a", {"array": ("float32", [2], 64)}), FIRST_VERSION)
    for message in [plan_of(request), update, StoreEntry("dict", b""), None]:
        assert_same(decode(encode(message)), message)


def test_a_request_travels_once_for_all_its_samples():
    first = Request("a", [1], SamplingParams(), 0, prompt_table=np.ones((256, 256), np.float32))
    second = Request("b", [2], SamplingParams(), 0)
    plan = plan_of(first, second, first, second)
    encoded = encode(plan)
    assert len(encoded) < 1.1 * first.prompt_table.nbytes
    assert_same(decode(encoded), plan)


def test_a_users_subclass_and_numpy_scalars_arrive_plain():
    class Mine(SamplingParams):
        pass

    [setup] = decode(encode(plan_of(Request("a", [np.int64(1)], Mine(n=2), 0)))).setups
    assert_same(setup.request, Request("a", [1], SamplingParams(n=2), 0))


def test_nothing_else_can_be_built():
    def framed(value):
        text = json.dumps(value).encode()
        return struct.pack("<Q", len(text)) + text + bytes(8)

    assert decode(framed({"array": ["<i8", [1], 8]})) == [0]
    for data in [
        framed({"Popen": ["true"]}),
        framed({"array": ["O", [1], 8]}),
        pickle.dumps([0] * 9),
    ]:
        with pytest.raises(ValueError):  # noqa: PT011 (each has its own words)
            decode(data)
    with pytest.raises(TypeError, match="cannot be sent"):
        encode([print])
