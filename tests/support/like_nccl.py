"""gloo, made to fail as NCCL does."""

import threading
import time
import weakref
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from octavo.engine.runtime import startup
from octavo.engine.runtime.graphs import StepGraphs
from octavo.kernels import collectives

_GIVE_UP_S = 60  # so that a test fails instead of hanging


class LikeNccl:
    """A collective that lacks a rank never raises. It ends, with garbage, at an abort.

    The abort then waits until every graph is freed, and no new collective starts meanwhile.
    """

    def __init__(self, gloo, graphs):
        self.is_stuck = False  # as if a GPU had hung, whose rank lives on
        self.abort_ended = threading.Event()
        self._gloo = gloo
        self._graphs = graphs
        self._released = threading.Event()
        self.allreduce = partial(self._run, gloo.allreduce)
        self.allgather = partial(self._run, gloo.allgather)
        self.broadcast = partial(self._run, gloo.broadcast)

    def _set_default_timeout(self, timeout):
        self.timeout = timeout

    def abort(self):
        self._released.set()
        give_up = time.monotonic() + _GIVE_UP_S
        while self._graphs and time.monotonic() < give_up:
            time.sleep(0.01)
        if not self._graphs:
            self.abort_ended.set()

    def _run(self, collective, *arguments):
        assert not arguments[-1].asyncOp, "it would hop to torch's own stream"
        if self._released.is_set():
            assert self.abort_ended.wait(_GIVE_UP_S), "the abort still holds torch's mutex"
            raise RuntimeError("NCCL communicator was aborted")
        if not self.is_stuck:
            try:
                return collective(*arguments).wait() and None
            except RuntimeError:
                pass
        assert self._released.wait(_GIVE_UP_S), "nothing aborted the collective"
        return None


@contextmanager
def like_nccl():
    """An engine that starts in this process gets such a group, and holds graphs."""
    graphs = weakref.WeakSet()
    connect = collectives._connect_gloo
    capture = StepGraphs._capture
    warm_up = startup._warm_up

    def capture_and_watch(self, shape):
        graph = capture(self, shape)
        graphs.add(graph)
        return graph

    def warm_up_and_capture(runner, *arguments):
        num_blocks = warm_up(runner, *arguments)
        # The other ranks have no graphs, so this one must not pad, nor sum for its own.
        with patch.object(collectives.Group, "sum", lambda self, x: x):
            runner.capture_graphs()
        runner.graphs.shape_for = lambda spans: None
        return num_blocks

    with (
        patch.object(collectives, "_connect_gloo", lambda *args: LikeNccl(connect(*args), graphs)),
        patch.object(StepGraphs, "_capture", capture_and_watch),
        patch.object(startup, "_warm_up", warm_up_and_capture),
    ):
        yield graphs
