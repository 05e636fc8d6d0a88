from types import SimpleNamespace

from octavo.cluster.gateway.admission import Admission


def admit(admission, caller, count):
    is_admitted = not admission.wait_s(caller, count, capacity=100)
    if is_admitted:
        admission.enter(caller, count)
    return is_admitted


def test_a_full_queue_refuses_only_callers_over_their_share():
    admission = Admission()
    assert admit(admission, "large", 1000)  # or so large a call could never run
    assert not admit(admission, "large", 1)
    assert not admit(admission, "other", 51)
    assert admit(admission, "other", 50)
    assert not admit(admission, "other", 1)
    assert admit(admission, "third", 33)


def test_no_number_of_callers_lifts_the_bound():
    for size in (1, 3, 10):
        admission = Admission()
        admit(admission, "large", 100)
        for number in range(1000):
            admit(admission, str(number), size)
        assert 100 < admission.num_in_flight <= 200


def test_the_wait_is_estimated_from_how_fast_requests_end(monkeypatch):
    now = 0
    monkeypatch.setattr(
        "octavo.cluster.gateway.admission.time", SimpleNamespace(monotonic=lambda: now)
    )
    admission = Admission()
    admission.enter("a", 200)
    for _ in range(100):
        now += 0.5
        admission.leave("a")
    now += 0.5
    waits = [admission.wait_s("a", count, capacity=110) for count in (10, 11, 50, 999)]
    assert waits == [0, 1, 20, 50]
    now += 3600
    assert admission.wait_s("a", 50, capacity=110) == 60
