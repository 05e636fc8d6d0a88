"""A batch job, from its driver's side: open it, `read`, `run`, then `write`."""

import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa

from octavo.batch import output
from octavo.batch.checkpoint import Checkpoint
from octavo.batch.config import BatchConfig
from octavo.batch.destination import Destination
from octavo.batch.identity import difference, identify
from octavo.batch.ingest import Ingest, find_inputs
from octavo.batch.results import Json, passed_name
from octavo.batch.row_requests import canonical_name
from octavo.batch.row_store import RowStore
from octavo.engine.errors import ConfigError, EngineError
from octavo.records.files import File
from octavo.records.reader import stored_schema

_MAX_FRUITLESS_PASSES = 3


@dataclass
class Tally:
    rows: int = 0
    done: int = 0  # errors included
    errors: int = 0
    resumed: int = 0  # saved by earlier runs
    # Of this run, from when its first engine was ready.
    tokens: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0


@contextmanager
def open_job(config: BatchConfig) -> Iterator["Job"]:
    """Refuses to touch an output that belongs to another job."""
    with ExitStack() as stack:
        try:
            yield Job(config, stack)
        except sqlite3.OperationalError as error:
            raise ConfigError(
                f"cannot write scratch files beside the output or in TMPDIR: {error}"
            ) from None


class Job:
    def __init__(self, config: BatchConfig, stack: ExitStack) -> None:
        self.tally = Tally()
        self.destination = Destination(config.output, config.format)
        self._config = config
        self._checkpoint = Checkpoint(self.destination.state)
        self._inputs = self._find_inputs()
        self._identity = identify(config, self._inputs, self.destination.format)
        self._row_store = stack.enter_context(
            closing(RowStore(stack.enter_context(self._checkpoint.scratch())))
        )
        self._ingest = Ingest(self._row_store, config)
        self._is_resumed = self.is_finished = False
        with suppress(ConfigError) if config.overwrite else nullcontext():
            self._meet_earlier_run()

    def read(self) -> list[str]:
        """Returns notices about the input."""
        self._ingest.read(self._inputs)
        refused = self._ingest.num_refused
        self.tally = Tally(self._row_store.num_rows, done=refused, errors=refused)
        if self._is_resumed:
            for results in self._checkpoint.saved():
                self._count(results)
            self.tally.resumed = self.tally.done - refused
        return self._ingest.notices

    def run(self) -> Iterator[Tally]:
        """Needs Ray. Yields after each save."""
        from octavo.batch.pipeline import run_pass  # Ray must not be imported earlier

        tally, start, fruitless = self.tally, None, 0
        while (missing := tally.rows - tally.done) > 0:
            if fruitless == _MAX_FRUITLESS_PASSES:
                raise EngineError("the engines' actors keep dying; Ray's logs say why")
            for results, tokens, engine_seconds in run_pass(self._row_store, missing, self._config):
                if not self._is_resumed:  # only now: a job that cannot start replaces nothing
                    self._begin()
                self._checkpoint.save(results)
                self._count(results)
                start = start or time.monotonic() - engine_seconds
                tally.tokens += tokens
                tally.seconds = time.monotonic() - start
                yield tally
            fruitless = fruitless + 1 if tally.rows - tally.done == missing else 0

    def write(self) -> None:
        schema = None
        if self.destination.format == "parquet":
            schema = output.parquet_schema(self._rows, self._ingest.kind, self._stored_types())
        rows = self._rows()
        for file, count in self.destination.parts(self.tally.rows):
            with file.writing(self._checkpoint.folder) as stream:
                if schema is None:
                    output.write_jsonl(stream, islice(rows, count))
                else:
                    output.write_parquet(stream, islice(rows, count), schema)
        counts = {"rows": self.tally.rows, "errors": self.tally.errors}
        self._checkpoint.finish(self._identity, counts)

    def _find_inputs(self) -> dict[str, File]:
        source, destination = File.at(self._config.input), self.destination
        if source == destination.place or source in destination.existing():
            raise ConfigError(f"{source} is both the input and the output")
        return find_inputs(source, excluded=[destination.place, destination.state])

    def _meet_earlier_run(self) -> None:
        place, existing = self.destination.place, self.destination.existing()
        advice = "Choose another output, or start again with --overwrite."
        if (manifest := self._checkpoint.manifest()) is None:
            if existing:
                raise ConfigError(f"{existing[0]} exists, and is not from this job. {advice}")
            return
        if reason := difference(manifest["identity"], self._identity):
            raise ConfigError(f"{place} belongs to another job; {reason}. {advice}")
        counts = manifest["finished"]
        if counts is None:
            self._is_resumed = True  # even with `overwrite`: the same command must resume
        elif self._config.overwrite:
            return
        elif all(file in existing for file, _ in self.destination.parts(counts["rows"])):
            self.is_finished = True
            self.tally = Tally(counts["rows"], counts["rows"], counts["errors"], counts["rows"])

    def _begin(self) -> None:
        for file in self.destination.existing():
            file.delete()
        self._checkpoint.start(self._identity)
        self._is_resumed = True

    def _count(self, results: pa.Table) -> None:
        for result in results.to_pylist():
            if self._row_store.add_result(**result):
                self.tally.done += 1
                self.tally.errors += result["failed"]

    def _rows(self) -> Iterator[Json]:
        kind = self._ingest.kind
        return (output.output_row(row, result, kind) for row, result in self._row_store.rows())

    def _stored_types(self) -> dict[str, Any]:
        """Of the columns on which the input files agree, if they are all Parquet."""
        schemas = list(map(stored_schema, self._inputs.values()))
        if any(schema is None for schema in schemas):
            return {}
        types = {(f.name, f.type) for schema in schemas for f in schema or ()}
        counts, kind = Counter(name for name, _ in types), self._ingest.kind
        return {passed_name(canonical_name(n), kind): t for n, t in types if counts[n] == 1}
