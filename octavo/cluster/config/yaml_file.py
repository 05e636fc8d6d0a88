"""Reads a YAML file of options. The option's type decides what its text means, not YAML's guess."""

import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from octavo.engine.errors import ConfigError
from octavo.records.files import File
from octavo.records.reader import read_text

_TAG = "tag:yaml.org,2002:"
_LEADING_ZEROS = re.compile(r"[-+]?0[0-9_]+")
_SCHEMA_KEY = "json"  # it holds a JSON schema, whose keys are not options


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would let the last of two equal keys win."""
        seen = set()
        for key, _ in node.value:
            name = str(key.value)
            if name in seen:
                raise yaml.MarkedYAMLError(None, None, f"{name!r} is given twice", key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: Any) -> int:
        """PyYAML would read 0100 as octal."""
        if _LEADING_ZEROS.fullmatch(node.value):
            return int(node.value.replace("_", ""))
        return super().construct_yaml_int(node)


_Loader.add_constructor(f"{_TAG}int", _Loader.construct_yaml_int)


def read_yaml(path: Path, *sections: type) -> Any:
    """The annotations of `sections` say which options are text. Those stay as they were written."""
    hints = [pair for section in sections for pair in get_type_hints(section).items()]
    text_keys = {key for key, hint in hints if _is_text(hint)}
    text = read_text(File.at(path), encoding=None)
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _keep_text(root, text_keys)
        return loader.construct_document(root)
    except (RecursionError, ValueError, yaml.YAMLError) as error:  # ValueError: an impossible date
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise ConfigError(f"{path}{where}: not valid YAML: {problem}") from None


def _is_text(hint: Any) -> bool:
    """Or a collection of texts."""
    origin = get_origin(hint)
    if origin is Literal:
        return all(isinstance(choice, str) for choice in get_args(hint))
    if origin in (Union, UnionType, Mapping, Sequence, dict, list):
        return all(map(_is_text, get_args(hint)))
    return hint in (str, NoneType)


def _keep_text(node: yaml.Node, text_keys: Container[str]) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _keep_text(item, text_keys)
    elif isinstance(node, yaml.MappingNode):
        for index, (key, value) in enumerate(node.value):
            if str(key.value) in text_keys:
                node.value[index] = (key, _as_text(value))
            elif key.value != _SCHEMA_KEY:
                _keep_text(value, text_keys)


def _as_text(node: yaml.Node) -> yaml.Node:
    """A copy, since an alias may use the same node as a number."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, list(map(_as_text, node.value)), node.start_mark)
    if isinstance(node, yaml.MappingNode):
        pairs = [(_as_text(key), _as_text(value)) for key, value in node.value]
        return yaml.MappingNode(node.tag, pairs, node.start_mark)
    if node.tag.removeprefix(_TAG) in ("bool", "float", "int", "timestamp", "value"):
        return yaml.ScalarNode(f"{_TAG}str", node.value, node.start_mark)
    return node
