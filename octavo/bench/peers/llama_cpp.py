"""llama.cpp's server as a baseline. Its KV cache stays 16-bit, which is its default and faster."""

import asyncio
import math
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiohttp

from octavo.bench.peers.conversion import converted, failure
from octavo.bench.server import HOST, free_port
from octavo.bench.setting import Setting
from octavo.bench.timing import Output, Timed
from octavo.bench.workloads import Job, warm_up_job
from octavo.cluster.local.machine import count_cores
from octavo.engine.errors import EngineError

_TYPES = {"float32": "f32", "bfloat16": "bf16", "int8": "q8_0"}
_FILE = "model.gguf"


def convert(model: str, setting: Setting) -> Path:
    """Its float32 arithmetic needs float32 weights: it rounds activations to the weights' type."""
    assert setting.llama_cpp is not None
    converter = setting.llama_cpp / "convert_hf_to_gguf.py"
    kind = _TYPES[setting.precision]

    def command(source: Path, target: Path) -> list[str | Path]:
        return [sys.executable, converter, source, "--outtype", kind, "--outfile", target / _FILE]

    return converted(model, f"llama-cpp-{kind}", command)


def run(folder: Path, setting: Setting, workload: str, jobs: list[Job]) -> Timed:
    """On a new server, so that its prefix cache is empty."""
    assert setting.llama_cpp is not None
    port = free_port()
    program = setting.llama_cpp / "build" / "bin" / "llama-server"
    command: list[str | Path] = [program, "--model", folder / _FILE]
    command += ["--host", HOST, "--port", str(port), "--threads", str(count_cores())]
    command += _slots(workload, jobs)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            return asyncio.run(_time(server, f"http://{HOST}:{port}", jobs))
        except aiohttp.ClientError:
            server.terminate()
            status = server.wait()
            log.seek(0)
            raise failure(program, status, log.read()) from None
        finally:
            server.terminate()


def _slots(workload: str, jobs: list[Job]) -> list[str]:
    """The fastest settings found. A prefix is reused only by the slot that holds it."""
    lengths = [len(job.prompt) + job.new_tokens + 1 for job in jobs]
    if workload == "shared_prefix":
        return ["--parallel", "4", "--ctx-size", str(4 * _whole_pages(max(lengths)))]
    context = _whole_pages(sum(lengths))
    return ["--parallel", str(len(jobs)), "--ctx-size", str(context), "--kv-unified"]


def _whole_pages(num_tokens: int) -> int:
    return math.ceil(num_tokens / 256) * 256


async def _time(server: subprocess.Popen[bytes], url: str, jobs: list[Job]) -> Timed:
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
        await _wait_until_ready(server, session)
        await _complete(session, warm_up_job(jobs))
        start = time.perf_counter()
        outputs = await asyncio.gather(*(_complete(session, job) for job in jobs))
        return Timed(time.perf_counter() - start, outputs)


async def _wait_until_ready(
    server: subprocess.Popen[bytes], session: aiohttp.ClientSession
) -> None:
    """Or until it has exited, which the first request then shows."""
    while server.poll() is None:
        with suppress(aiohttp.ClientConnectionError):
            async with session.get("/health") as response:
                if response.ok:
                    return
        await asyncio.sleep(0.1)


async def _complete(session: aiohttp.ClientSession, job: Job) -> Output:
    body = {
        "prompt": job.prompt,
        "n_predict": job.new_tokens,
        "samplers": ["top_k"],
        "top_k": 1,
        "ignore_eos": True,
        "return_tokens": True,
    }
    async with session.post("/completion", json=body) as response:
        reply = await response.json()
    if not response.ok:
        raise EngineError(f"llama-server failed: {reply['error']['message']}")
    token_ids: list[int] = reply["tokens"]
    return token_ids
