"""Published chat templates, and a server whose model says what a test tells it to."""

import asyncio
import importlib.util
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import transformers

from octavo.calls.progress import Progress
from octavo.engine.request import Delta
from octavo.text.streams import TextStream
from tests.support.tiny_models import EOS, edit_config

SPECIAL_MARKERS = """[TOOL_CALLS] [ARGS] [THINK] [/THINK] <|start|> <|end|> <|channel|> <|message|>
    <|constrain|> <|call|> <|return|> <|tool_call> <tool_call|> <|"|> <|channel> <channel|>
    <|im_start|> <|im_end|>""".split()
PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def published_template(name):
    """TRL keeps a copy of many."""
    trl = Path(importlib.util.find_spec("trl").origin).parent
    return (trl / "chat_templates" / f"{name}.jinja").read_text()


def save_marked_model(source, folder, template="qwen3"):
    """It has the tokens of every format. Load it with dummy weights."""
    shutil.copytree(source, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(SPECIAL_MARKERS, special_tokens=True)
    tokenizer.add_tokens(PLAIN_MARKERS)
    tokenizer.chat_template = published_template(template)
    tokenizer.save_pretrained(folder)
    edit_config(folder, vocab_size=len(tokenizer), max_position_embeddings=4096)
    return folder


@contextmanager
def saying(client, *replies):
    """A `local_server` gives these replies in turn, or raises them. Yields its prompts."""
    tokenizer = client.engine.tokenizer
    remaining = iter(replies)
    prompts = []

    async def generate(request, timeout_s, destination, send_slots):
        prompts.append(tokenizer.decode(request.prompt_token_ids))
        reply = next(remaining)
        text, error = reply if isinstance(reply, tuple) else (reply, None)
        token_ids = [*tokenizer.encode(text, add_special_tokens=False), EOS]
        stream = TextStream(request, tokenizer, lambda *_: None)
        for count, token_id in enumerate(token_ids, 1):
            delta = Delta(request.request_id, 0, [token_id], num_cached_tokens=3)
            if token_id == EOS and error is not None:
                raise error
            if token_id == EOS or token_id in request.params.stop_token_ids:
                delta.finish_reason = "stop"
            elif count == request.params.max_tokens:
                delta.finish_reason = "length"
            stream.push(delta)
            yield Progress.local([delta])
            await asyncio.sleep(0)
            if delta.finish_reason:
                return

    with patch.object(client.pool, "generate", generate):
        yield prompts
