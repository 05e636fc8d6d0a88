"""Many streams at once, to compare a disturbed run with an undisturbed one."""

import asyncio
import inspect

import httpx2 as httpx
import openai

from tests.support.local_server import client_for
from tests.support.names import CAT


async def run_streams(port, disturb=None, *, count, max_tokens):
    """Each stream's text, ids, logprobs and usage. `disturb` runs once all have begun."""
    async with client_for(port, openai.AsyncOpenAI) as client:
        calls = [
            client.completions.create(
                model=None,
                prompt=f"{index}: {CAT}",
                max_tokens=max_tokens,
                temperature=index % 2,
                seed=index,
                logprobs=0,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"return_token_ids": True, "ignore_eos": True},
            )
            for index in range(count)
        ]
        streams = await asyncio.gather(*calls)
        if disturb and inspect.isawaitable(disturbing := disturb()):
            await disturbing
        return await asyncio.gather(*map(_read, streams))


def health(port):
    return httpx.get(f"http://127.0.0.1:{port}/health").status_code


async def _read(stream):
    *chunks, last = [chunk async for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks]
    return (
        "".join(choice.text for choice in choices),
        [token_id for choice in choices for token_id in choice.token_ids],
        [logprob for choice in choices for logprob in choice.logprobs.token_logprobs],
        (choices[-1].finish_reason, last.usage.prompt_tokens, last.usage.completion_tokens),
    )
