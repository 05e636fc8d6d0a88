"""From the bytes of a body to plain values, within limits that keep every later step short.

A parser holds the GIL until it is done, so a large body is parsed in a child process. The child
runs this module, which therefore imports little.
"""

import gc
import json
import pickle
import subprocess
import sys
from collections import Counter
from typing import Any

import msgpack

from octavo.calls.errors import BodyError
from octavo.engine.children import start_module
from octavo.engine.errors import InvalidRequestError

MAX_VALUES = 2**22
MAX_OBJECTS = 2**19  # values that are not numbers: keys, strings, lists and mappings
MAX_LIST_LENGTH = 2**21
MAX_STRING_LENGTH = 2**24
# Bulk fields are handled in pieces. Any other is validated, rendered and encoded in one go, so
# it has tighter limits.
MAX_FIELD_VALUES = 2**17
MAX_FIELD_CHARACTERS = 2**23
_BULK_FIELDS = """documents input logit_bias prompt prompt_embedding_table prompt_token_ids queries
    source sources text text_1 text_2 texts tokens""".split()
_MAX_FIELDS = 128
_MAX_NAME_LENGTH = 256

NOT_AN_OBJECT = "the body must be a JSON object, sent with Content-Type: application/json"


def parse(data: bytes, kind: str) -> Any:
    """`kind` is json or msgpack."""
    try:
        content = _from_json(data) if kind == "json" else _from_msgpack(data)
    except BodyError:
        raise
    except json.JSONDecodeError as error:
        raise BodyError(
            f"the body is not valid JSON: {error.msg} at character {error.pos}"
        ) from None
    except (ValueError, TypeError, RecursionError) as error:
        label = "JSON" if kind == "json" else kind
        reason = str(error) or type(error).__name__
        raise BodyError(f"the body is not valid {label}: {reason}") from None
    if not isinstance(content, dict):
        raise BodyError(NOT_AN_OBJECT)
    if len(content) > _MAX_FIELDS:
        raise BodyError(f"the body has more than {_MAX_FIELDS} fields")
    for name, value in content.items():
        if not isinstance(name, str) or len(name) > _MAX_NAME_LENGTH:
            raise BodyError(f"a field's name must be text of at most {_MAX_NAME_LENGTH} characters")
        if len(data) > MAX_FIELD_VALUES:  # a smaller body cannot exceed any limit
            check_field(name, value)
    return content


def parse_in_child(data: bytes, kind: str) -> Any:
    with start_module(
        __name__, kind, process_group=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdin is not None
        assert child.stdout is not None
        with child.stdin:
            child.stdin.write(data)
        # Safe to unpickle: the child wrote it, not the client. Each read releases the GIL.
        result = pickle.load(child.stdout)
    if isinstance(result, Exception):
        raise result
    return result


def _from_json(data: bytes) -> Any:
    text = data.decode(json.detect_encoding(data), "surrogatepass")  # as `json.loads` would
    if len(text) > MAX_OBJECTS:
        _check_json_counts(text)
    return json.loads(text)


def _check_json_counts(text: str) -> None:
    """Count values without parsing them: the 2 bytes of `[]` become a list of 64 bytes."""
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    num_strings = unescaped.count('"') // 2
    _check_counts(num_values=0, num_objects=num_strings)  # before `split` makes that many
    outside_strings = "".join(unescaped.split('"')[::2])
    num_containers = outside_strings.count("[") + outside_strings.count("{")
    num_values = outside_strings.count(",") + 1
    _check_counts(num_values, num_strings + num_containers)


def _from_msgpack(data: bytes) -> Any:
    """Counts values whenever the parser completes a list or a mapping."""
    num_values = 0
    num_objects = 0

    def count(container: Any) -> Any:
        nonlocal num_values, num_objects
        num_values += len(container)
        num_objects += 1  # the container itself
        if isinstance(container, dict):
            num_objects += len(container)  # its keys
        else:
            num_objects += _count_objects(container)
        _check_counts(num_values, num_objects)
        return container

    return msgpack.unpackb(
        data,
        strict_map_key=False,
        list_hook=count,
        object_hook=count,
        max_array_len=MAX_LIST_LENGTH,
        max_map_len=MAX_OBJECTS,
    )


def _count_objects(items: list[Any]) -> int:
    """The strings and the like among `items`. Lists and mappings have been counted already."""
    kinds = Counter(map(type, items))
    return len(items) - sum(kinds[kind] for kind in (int, float, bool, type(None), list, dict))


def _check_counts(num_values: int, num_objects: int) -> None:
    if num_objects > MAX_OBJECTS:
        raise BodyError(f"the body has more than {MAX_OBJECTS:,} strings, lists and objects")
    if num_values > MAX_VALUES:
        raise BodyError(f"the body has more than {MAX_VALUES:,} values")


def check_field(name: str, value: Any) -> None:
    num_values = 0
    num_characters = 0
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str | bytes):
            _check_size(name, len(item), MAX_STRING_LENGTH, "characters in one string")
            num_characters += len(item)
        elif isinstance(item, dict | list | tuple):
            children = [*item, *item.values()] if isinstance(item, dict) else item
            _check_size(name, len(item), MAX_LIST_LENGTH, "values in one list")
            num_values += len(children)
            has_only_numbers = set(map(type, children)) <= {int, float}
            if not has_only_numbers:
                pending += children
        if name not in _BULK_FIELDS:
            _check_size(name, num_values, MAX_FIELD_VALUES, "keys and values")
            _check_size(name, num_characters, MAX_FIELD_CHARACTERS, "characters")


def _check_size(name: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise InvalidRequestError(name, f"has more than {limit:,} {unit}")


def _main(kind: str) -> None:
    gc.disable()  # it would walk the new objects again and again, and none is garbage
    try:
        answer = pickle.dumps(parse(sys.stdin.buffer.read(), kind))
    except (BodyError, InvalidRequestError) as error:
        answer = pickle.dumps(error)
    except RecursionError:
        answer = pickle.dumps(BodyError("the body is nested too deeply"))
    sys.stdout.buffer.write(answer)


if __name__ == "__main__":
    _main(sys.argv[1])
