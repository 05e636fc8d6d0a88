"""The functions that a reply may call: how they constrain sampling, and how calls are found."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from octavo.engine.errors import InvalidRequestError
from octavo.engine.sampling_params import SamplingParams
from octavo.text.grammars import json_rule
from octavo.text.parsers.tool_calls import OPENERS, ToolCallParser
from octavo.text.tokenizer import Tokenizer

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Toolbox:
    schemas: Mapping[str, Mapping[str, Any] | None]  # of the arguments, by function name
    is_forced: bool  # the reply must be a call
    is_parallel: bool  # it may have several
    has_format: bool = False  # a reply that calls nothing must follow a JSON schema

    def parser(self) -> ToolCallParser:
        # An answer in the format is a JSON object too, so only a tag can tell a call from it.
        needs_tag = self.has_format and not self.is_forced
        return ToolCallParser(self.schemas, needs_tag=needs_tag)

    def applied_to(self, params: SamplingParams, tokenizer: Tokenizer) -> SamplingParams:
        if not params.detokenize:
            raise InvalidRequestError("tools", "needs detokenize")
        if self.is_forced:
            return replace(params, structured_outputs={"grammar": self._grammar()})

        tag_ids = [tokenizer.added_ids[tag] for tag in OPENERS if tag in tokenizer.added_ids]
        if tokenizer.special_ids.intersection(tag_ids):  # the parser must see the tags
            params = replace(params, skip_special_tokens=False)
        if params.structured_outputs is None:
            return params
        if "json" not in params.structured_outputs:
            raise InvalidRequestError("tools", "can be combined only with a JSON format")

        opener = f"<[{tag_ids[0]}]>" if tag_ids else json.dumps(OPENERS[0])  # a token, or text
        answer = json_rule(json.loads(params.structured_outputs["json"]))
        return replace(params, structured_outputs={"grammar": self._grammar(opener, answer)})

    def _grammar(self, opener: str = "", answer: str | None = None) -> str:
        """In llguidance's Lark: calls that each start with `opener`, or else an `answer`."""
        start = 'call ("\\n" call)*' if self.is_parallel else "call"
        if answer is None:
            rules = [f"start: {start}"]
        else:
            rules = [f"start: {start} | answer", f"answer: {answer}"]

        calls = []
        argument_rules = []
        for index, (name, schema) in enumerate(self.schemas.items()):
            header = json.dumps(f'{{"name": "{name}", "arguments": ')
            calls.append(f'{opener} {header} arguments_{index} "}}"')
            object_schema = {**(schema or _NO_PARAMETERS), "type": "object"}
            argument_rules.append(f"arguments_{index}: {json_rule(object_schema)}")
        return "\n".join([*rules, f"call: {' | '.join(calls)}", *argument_rules])
