"""Reads a YAML file of options."""

from pathlib import Path
from typing import Any

import yaml

from octavo.engine.errors import ConfigError
from octavo.records.files import File
from octavo.records.reader import read_text


class _Loader(yaml.SafeLoader):
    """PyYAML would let the last of two equal keys win."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            name = str(key.value)
            if name in seen:
                raise yaml.MarkedYAMLError(None, None, f"{name!r} is given twice", key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    text = read_text(File.at(path), encoding=None)
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise ConfigError(f"{path}{where}: not valid YAML: {problem}") from None
