"""A child process for the programs that come with requests: chat templates and grammars.

Neither can reach a file or the network, but either can loop for ever, take all memory or overflow
the stack. Here that ends one job, and not the server.
"""

import json
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil

from octavo.engine.children import start_module
from octavo.engine.errors import InvalidRequestError

_MAX_SECONDS = 3
_MAX_BYTES = 2**30
_MAX_CHARACTERS = 2**24
_STACK_BYTES = 2**21  # smaller than any other stack, so what passes here cannot overflow those


class Sandbox:
    """Runs one function, a call at a time. The process starts on first use, and ends with ours."""

    def __init__(self, job: str, param: str) -> None:
        """`job` names the function as "module:name". Failures are blamed on the field `param`."""
        self._job = job
        self._param = param
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def run(self, arguments: dict[str, Any]) -> str:
        with self._lock:
            answer = self._exchange(arguments)
        if not answer:
            problem = f"is too complex: it may take {_MAX_SECONDS} s, and only so much memory"
            raise InvalidRequestError(self._param, problem)
        text, problem = json.loads(answer)
        if problem:
            raise InvalidRequestError(self._param, f"cannot be used: {problem}")
        return str(text)

    def _exchange(self, arguments: dict[str, Any]) -> str:
        """The child's answer, as a line of JSON. Empty if the job killed it."""
        process = self._live_process()
        assert process.stdin is not None
        assert process.stdout is not None
        answer = ""
        try:
            with suppress(OSError):
                print(json.dumps(arguments), file=process.stdin, flush=True)
            answer = process.stdout.readline()
        finally:
            if not answer:  # after Ctrl-C too, or the next job would get this one's answer
                process.kill()
                process.wait()
        return answer

    def _live_process(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:
            self._process = start_module(
                __name__,
                self._job,
                process_group=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        return self._process


def _serve(job_name: str) -> None:
    answers = sys.stdout
    sys.stdout = sys.stderr  # whatever a library prints must not look like an answer

    # No job needs torch, but transformers imports it whenever it can find it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    job = pkgutil.resolve_name(job_name)  # before the limits, so that imports do not count

    _limit_memory()
    worker = ThreadPoolExecutor(1)  # only a new thread gets the small stack
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)  # CPU time; SIGPROF ends the process
        try:
            text = worker.submit(job, **json.loads(line)).result()
            answer = [text, ""] if len(text) <= _MAX_CHARACTERS else ["", "its text is too long"]
        except Exception as error:
            answer = ["", str(error)[:500] or type(error).__name__]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), file=answers, flush=True)


def _limit_memory() -> None:
    limit = psutil.Process().memory_info().vms + _MAX_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)


if __name__ == "__main__":
    _serve(sys.argv[1])
