"""Which of a row's columns Octavo reads, and what the user is told about them."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from octavo.batch.settings import POOLING_SETTINGS, SETTINGS
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.records.record import column_key

ID_COLUMNS = ("custom_id", "id")
PROMPT_COLUMNS = ("prompt", "messages", "prompt_token_ids")
OPENAI_COLUMNS = ("custom_id", "method", "url", "body")
CHAT_COLUMNS = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")
TASK_COLUMNS = {
    "generate": ("decoder_prompt_token_ids", "sampling_params", *SETTINGS),
    "score": ("continuation",),
    "embed": POOLING_SETTINGS,
    "classify": POOLING_SETTINGS,
    "rerank": ("document", *POOLING_SETTINGS),
}
OPTION_COLUMNS = (*CHAT_COLUMNS, *TASK_COLUMNS["generate"], *TASK_COLUMNS["score"])

_KNOWN_COLUMNS = frozenset((*ID_COLUMNS, *PROMPT_COLUMNS, *OPTION_COLUMNS))
# A user may expect these to act, as they do over HTTP or in transformers.
_LIKE_OPTIONS = {*OPTION_COLUMNS, *ChatBody.model_fields, "documents", "max_new_tokens", "system"}
_MAX_COLUMNS = 4096  # each row of JSON may bring new names


def canonical_name(name: str, data_columns: Collection[str], task: str) -> str:
    """The columns that Octavo reads are found whatever their case. Others keep their spelling."""
    key = column_key(name)
    if key == "prompt_logprobs" and key in data_columns:
        return f"input_{name}"  # or the result would replace it
    is_read = key in _KNOWN_COLUMNS or key in TASK_COLUMNS[task]
    return key if is_read and key not in data_columns else name


def canonical(
    fields: Mapping[str, Any], data_columns: Collection[str], task: str
) -> dict[str, Any]:
    """With canonical names, unless two columns would then have the same."""
    renamed = {canonical_name(name, data_columns, task): value for name, value in fields.items()}
    return renamed if len(renamed) == len(fields) else dict(fields)


class ColumnReport:
    """Collects, over all rows, which columns acted as settings and which did not."""

    def __init__(self, named: Collection[str]) -> None:
        """The user has said what the `named` columns are."""
        self._named = named
        self._obeyed: set[str] = set()
        self._passed: set[str] = set()

    def add(self, passed: Collection[str], obeyed: Collection[str]) -> None:
        self._obeyed.update(obeyed)
        if len(self._passed) < _MAX_COLUMNS:
            self._passed.update(passed)

    def notices(self) -> list[str]:
        notices = []
        if self._obeyed:
            names = sorted(self._obeyed)
            notices.append(
                f"These columns act as settings, and override the job's: {', '.join(names)}."
                f" To keep them as data, add --data-columns {','.join(names)}"
            )
        for name in sorted(self._passed):
            key = column_key(name)
            if key.removeprefix("input_") in self._named or key in PROMPT_COLUMNS:
                continue
            notice = f"The column {name!r} only passes through"
            if name in self._obeyed:
                notices.append(f"{notice} in rows that are not chats.")
            elif key in _LIKE_OPTIONS:
                notices.append(f"{notice}: it is no setting of these rows.")
            elif similar := difflib.get_close_matches(key, OPTION_COLUMNS, n=1, cutoff=0.8):
                notices.append(f"{notice}. Is it {similar[0]}?")
        return notices
