"""A process of its own for the programs that come with requests: chat templates and grammars.

Neither can reach a file or the network, but either can loop for ever, take all memory or overflow
the stack. Here that ends one job, and not the server.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil

from octavo.engine.children import start_module
from octavo.engine.errors import InvalidRequestError

_MAX_SECONDS = 3
_MAX_BYTES = 2**30
_MAX_CHARACTERS = 2**24
_STACK_BYTES = 2**21  # less than anywhere else, so what passes here has room to spare


class Sandbox:
    """The process starts when it is first needed, and ends with this one."""

    def __init__(self, kind: str) -> None:
        """`kind` is the request's field: chat_template or structured_outputs."""
        self._kind = kind
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def run(self, arguments: dict[str, Any]) -> str:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                self._process = start_module(__name__, self._kind, process_group=0, **pipes)
            process, line = self._process, ""
            assert process.stdin and process.stdout  # noqa: PT018
            try:
                with suppress(OSError):
                    print(json.dumps(arguments), file=process.stdin, flush=True)
                line = process.stdout.readline()
            finally:
                if not line:  # after Ctrl-C too: the next job would get this one's answer
                    process.kill()
                    process.wait()
        if not line:
            problem = f"is too complex: it may take {_MAX_SECONDS} s, and only so much memory"
            raise InvalidRequestError(self._kind, problem)
        text, problem = json.loads(line)
        if problem:
            raise InvalidRequestError(self._kind, f"cannot be used: {problem}")
        return str(text)


def _job(kind: str) -> Callable[..., str]:
    if kind == "structured_outputs":
        from octavo.text.grammars import validate

        return validate
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers would import it
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    from transformers.utils.chat_template_utils import render_jinja_template

    return lambda **arguments: render_jinja_template(**arguments)[0][0]


def _serve(kind: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    job = _job(kind)
    limit = psutil.Process().memory_info().vms + _MAX_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    worker = ThreadPoolExecutor(1)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)  # of work; its signal ends the process
        try:
            text = worker.submit(job, **json.loads(line)).result()
            answer = [text, ""] if len(text) <= _MAX_CHARACTERS else ["", "its text is too long"]
        except Exception as error:
            answer = ["", str(error)[:500] or type(error).__name__]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
