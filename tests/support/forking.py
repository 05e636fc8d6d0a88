"""Engine processes and worker ranks that do not each import torch and Numba again.

The imports are most of a child's start. A test of what a child computes can fork it from a server
that has done them once. A test of how children start or end must not.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import threading
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from unittest.mock import patch

from octavo.engine import children

_FORKED_PACKAGES = ("octavo.engine.ranks.", "octavo.replicas.process.")

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["tests.support.preloaded"])


@contextmanager
def forked_children():
    """Yields the list of the children that are started inside it."""
    forking = _Subprocess()
    with patch.object(children, "subprocess", forking):
        yield forking.forked


class _Subprocess:
    def __init__(self):
        self.forked = []

    def __getattr__(self, name):
        return getattr(subprocess, name)

    def Popen(self, command, **options):
        module = command[command.index("-m") + 1]
        if not module.startswith(_FORKED_PACKAGES):
            return subprocess.Popen(command, **options)
        process = _ForkedProcess(module, **options)
        self.forked.append(process)
        return process


class _ForkedProcess:
    """Stands for the `Popen` of a module whose one argument is an inherited descriptor."""

    def __init__(self, module, *, env, stdin, pass_fds, process_group=None):
        # The server of older Pythons preloads without this process's `sys.path`.
        with patch.dict(os.environ, PYTHONPATH=env["PYTHONPATH"]):
            forkserver.ensure_running()
        [descriptor] = pass_fds
        has_started, starting = _server.Pipe(duplex=False)
        with has_started, starting, Connection(os.dup(descriptor)) as inherited:
            arguments = (module, inherited, env, process_group, starting)
            self._process = _server.Process(target=_run, args=arguments, daemon=True)
            self._process.start()
            starting.close()
            has_started.recv()
        self.pid = self._process.pid
        self.returncode = None
        # The server reports a status only once, so one thread waits for all.
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._reaper.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def kill(self):
        self._process.kill()

    def _reap(self):
        self._process.join()
        self.returncode = self._process.exitcode


def _run(module, inherited, env, process_group, starting):
    import torch

    if process_group is not None:
        os.setpgid(0, process_group)
    starting.send(None)
    os.environ.update(env)
    if "OMP_NUM_THREADS" in env:  # torch has read it already
        torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    sys.argv = [module, str(os.dup(inherited.fileno()))]
    inherited.close()
    sys.modules.pop(module, None)
    runpy.run_module(module, run_name="__main__")
