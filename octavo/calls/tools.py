"""The functions that a reply may call, and the grammars that hold it to them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from octavo.engine.errors import InvalidRequestError
from octavo.text.grammars import json_rule, structure_rule
from octavo.text.parsers import harmony
from octavo.text.parsers.tool_calls import CallFormat, Schemas
from octavo.text.tokenizer import Tokenizer

Structure = Mapping[str, str]  # as `SamplingParams.structured_outputs`

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Toolbox:
    schemas: Schemas
    is_forced: bool  # the reply must be a call
    is_parallel: bool  # it may have several


def json_grammar(
    toolbox: Toolbox, answer: Structure | None, calls: CallFormat, tokenizer: Tokenizer
) -> Structure:
    """Calls as JSON objects, which any model can write; or else an `answer`."""
    if answer is not None and "json" not in answer:
        raise InvalidRequestError("tools", "can be combined only with a JSON format")
    opener = ""
    if answer is not None:  # it is a JSON object too, so only a tag can tell a call from it
        own = [each for each in calls.openers if each in tokenizer.added_ids]
        opener = _literal((own or calls.openers)[0], tokenizer)

    start = 'call ("\\n" call)*' if toolbox.is_parallel else "call"
    alternatives = []
    for index, name in enumerate(toolbox.schemas):
        header = json.dumps(f'{{"name": "{name}", "arguments": ')
        alternatives.append(f'{opener} {header} arguments_{index} "}}"')
    if answer is not None:
        start += " | answer"
    return _lark([f"start: {start}", f"call: {' | '.join(alternatives)}"], toolbox, answer)


def harmony_grammar(
    toolbox: Toolbox | None, answer: Structure | None, tokenizer: Tokenizer
) -> Structure:
    """One message with its header: a call, or an `answer`."""
    channel = _literal(harmony.CHANNEL, tokenizer)
    constrain = _literal(harmony.CONSTRAIN, tokenizer)
    message = _literal(harmony.MESSAGE, tokenizer)
    alternatives = [] if answer is None else [f'{channel} "final" {message} answer']
    for index, name in enumerate(() if toolbox is None else toolbox.schemas):
        header = f'{channel} "commentary to=functions.{name} " {constrain} "json" {message}'
        alternatives.append(f"{header} arguments_{index}")
    return _lark([f"start: {' | '.join(alternatives)}"], toolbox, answer)


def _lark(rules: list[str], toolbox: Toolbox | None, answer: Structure | None) -> Structure:
    """Adds the rules `answer` and `arguments_0` to `arguments_n`."""
    if answer is not None:
        rules.append(f"answer: {structure_rule(answer)}")
    for index, schema in enumerate(() if toolbox is None else toolbox.schemas.values()):
        object_schema = {**(schema or _NO_PARAMETERS), "type": "object"}
        rules.append(f"arguments_{index}: {json_rule(object_schema)}")
    return {"grammar": "\n".join(rules)}


def _literal(marker: str, tokenizer: Tokenizer) -> str:
    """A token of its own, or text."""
    token_id = tokenizer.added_ids.get(marker)
    return json.dumps(marker) if token_id is None else f"<[{token_id}]>"
