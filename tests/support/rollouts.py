"""What a trainer sends to a server, and the check of what comes back."""

import glob
import socket

import pytest
from safetensors.torch import save

from tests.support import oracle

PUSH = "/update_weights_from_safetensors"
AS_BYTES = {"content-type": "application/octet-stream"}


def files_in(folder, name="*.safetensors"):
    """`Path.rglob` raises if a folder is removed meanwhile."""
    return glob.glob(f"{glob.escape(str(folder))}/**/{name}", recursive=True)


def push(http, tensors, version, keep=slice(None)):
    content = save(tensors)[keep]
    return http.post(PUSH, params={"weight_version": version}, content=content, headers=AS_BYTES)


def from_disk(http, folder, version):
    body = {"model_path": str(folder), "weight_version": version}
    return http.post("/update_weights_from_disk", json=body)


def begin_push(port, content, length, key="unused"):
    """Returns the connection, on which only `content` of the body has been sent."""
    connection = socket.create_connection(("127.0.0.1", port))
    head = [
        f"POST {PUSH}?weight_version=torn HTTP/1.1",
        "host: here",
        f"authorization: Bearer {key}",
        "content-type: application/octet-stream",
        f"content-length: {length}",
    ]
    connection.sendall("\r\n".join([*head, "", ""]).encode() + content)
    return connection


def rollout(prompt, max_tokens, **options):
    """The arguments of `completions.create`."""
    extra = {"ignore_eos": True, "return_token_ids": True}
    return {"model": "m", "prompt": prompt, "max_tokens": max_tokens, "logprobs": 0} | {
        "extra_body": extra,
        **options,
    }


def assert_made_by(folder, prompt, token_ids, logprobs):
    assert logprobs == pytest.approx(oracle.sampled_logprobs(folder, prompt, token_ids), abs=1e-3)


def assert_reply_matches(folders, prompt, reply):
    """`folders` has the checkpoint of each version."""
    for choice in reply.choices:
        whole = {"version": reply.weight_version, "start": 0, "end": len(choice.token_ids)}
        assert choice.weight_versions == [whole]
        logprobs = choice.logprobs.token_logprobs
        assert_made_by(folders[reply.weight_version], prompt, choice.token_ids, logprobs)
