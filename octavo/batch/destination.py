"""Where a job's output goes: one file, or a folder of shards."""

import re
from collections.abc import Iterator
from dataclasses import replace

from octavo.engine.errors import ConfigError
from octavo.records.files import File
from octavo.records.reader import TABLE_SUFFIXES

_SHARD_ROWS = 100_000
_SHARD = re.compile(r"part-\d{5,}\.(jsonl|parquet)")


class Destination:
    """`place` is the output itself, and `state` the folder of its checkpoint."""

    def __init__(self, location: str, output_format: str | None) -> None:
        place = File.at(location)
        self.place = place
        self._is_one_file = place.name.lower().endswith((".jsonl", ".parquet"))
        if self._is_one_file:
            self.format = place.suffix.removeprefix(".")
            self.state = replace(place, path=f"{place.path}.octavo")
        else:
            self.format = output_format or "jsonl"
            self.state = place / "_octavo"  # readers of Parquet folders skip such names
        if output_format not in (None, self.format):
            raise ConfigError(f"the format is {output_format}, but the output is {place}")
        if self._is_one_file and place.is_folder():
            raise ConfigError(f"{place} is a folder")
        has_file_suffix = place.suffix in (*TABLE_SUFFIXES, ".txt")
        if not self._is_one_file and (place.is_file() or has_file_suffix):
            raise ConfigError(f"the output must be a .jsonl or .parquet file or a folder: {place}")

    def parts(self, num_rows: int) -> Iterator[tuple[File, int]]:
        """Each file of the output, and its number of rows."""
        if self._is_one_file:
            yield self.place, num_rows
            return
        for index, start in enumerate(range(0, num_rows, _SHARD_ROWS)):
            shard = self.place / f"part-{index:05}.{self.format}"
            yield shard, min(_SHARD_ROWS, num_rows - start)

    def existing(self) -> list[File]:
        """The files that writing would replace, or leave beside its own as if they belonged."""
        if self._is_one_file:
            return [self.place] if self.place.is_file() else []
        return [file for file in self.place.files() if self._is_shard(file)]

    def _is_shard(self, file: File) -> bool:
        is_in_top_folder = file == self.place / file.name
        return is_in_top_folder and _SHARD.fullmatch(file.name) is not None
