"""The sandbox's job for a chat template that came with a request."""

from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template


def render(**arguments: Any) -> str:
    """`arguments` are transformers' own, with one conversation."""
    texts, _ = render_jinja_template(**arguments)
    return str(texts[0])
