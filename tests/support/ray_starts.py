"""A pytest plugin that fails a run which starts Ray too often. Each start takes about a minute."""

import threading
from contextlib import suppress

import psutil
import pytest

# The shared one, `octavo serve`, its Ctrl-C, the killed batch driver, and the hosts.
MAX_STARTS = 5
_PERIOD_S = 5  # every Ray lives longer than this


class RayStarts:
    """Every Ray has one GCS server, so this counts them however they were started."""

    def __init__(self):
        self._servers = set()
        self._finished = threading.Event()

    def pytest_sessionstart(self):
        threading.Thread(target=self._watch, daemon=True).start()

    def pytest_sessionfinish(self, session):
        self._finished.set()
        if len(self._servers) > MAX_STARTS:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        count = len(self._servers)
        if count > MAX_STARTS:
            problem = f"Ray was started {count} times; the limit is {MAX_STARTS}. Use `shared_ray`."
            terminalreporter.write_line(problem, red=True)
        elif count:
            terminalreporter.write_line(f"Ray was started {count} time(s).")

    def _watch(self):
        while not self._finished.wait(_PERIOD_S):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if process.name() == "gcs_server":
                        self._servers.add(process)
