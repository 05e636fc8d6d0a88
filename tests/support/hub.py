"""A Hugging Face hub inside the process, behind the real client and with an empty cache."""

import hashlib
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _http

COMMIT = "c0" * 20
UNREACHABLE = "unreachable"

# Its HTTP library depends on its version.
httpx = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]


class Hub:
    def __init__(self):
        self.repositories = {}  # a folder by name
        self.failures = {}  # a status or UNREACHABLE, by file name; "*" is every request
        self.is_mirror = False  # whose 404 lacks the hub's headers, so the cache cannot note it

    def answer(self, request):
        repository, _, rest = request.url.path.strip("/").partition("/resolve/")
        _, _, name = rest.partition("/")
        failure = self.failures.get(name) or self.failures.get("*")
        if failure == UNREACHABLE:
            raise httpx.ConnectError("no route to the hub", request=request)
        if failure:
            return httpx.Response(failure)

        path = Path(self.repositories.get(repository, "/nowhere"), name)
        headers = {"X-Repo-Commit": COMMIT}
        if not path.is_file():
            headers["X-Error-Code"] = "EntryNotFound"
            return httpx.Response(404, headers={} if name and self.is_mirror else headers)
        content = path.read_bytes()
        headers["ETag"] = hashlib.sha1(content).hexdigest()
        headers["Content-Length"] = str(len(content))
        body = b"" if request.method == "HEAD" else content
        return httpx.Response(200, headers=headers, stream=httpx.ByteStream(body))


@contextmanager
def fake_hub(cache):
    hub = Hub()
    transport = httpx.MockTransport(hub.answer)
    without_waits = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    huggingface_hub.close_session()
    with (
        patch.object(_http, "_GLOBAL_CLIENT_FACTORY", lambda: httpx.Client(transport=transport)),
        patch.object(_http, "time", without_waits),
        patch.object(constants, "HF_HUB_CACHE", str(cache)),
    ):
        yield hub
    huggingface_hub.close_session()
