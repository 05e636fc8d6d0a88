"""A batch job, from its driver's side: open it, `read`, `run`, then `write`."""

import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from octavo.batch import output
from octavo.batch.checkpoint import Checkpoint
from octavo.batch.columns import CHAT_COLUMNS, canonical_name
from octavo.batch.config import BatchConfig
from octavo.batch.destination import Destination
from octavo.batch.identity import arithmetic_of, difference, identify, rounding_difference
from octavo.batch.ingest import Ingest, find_inputs
from octavo.batch.results import Json, passed_name
from octavo.batch.row_store import RowStore
from octavo.engine.errors import ConfigError, EngineError
from octavo.records.files import File
from octavo.records.reader import stored_schema

_MAX_PASSES_WITHOUT_PROGRESS = 3


@dataclass
class Tally:
    rows: int = 0
    done: int = 0  # errors included
    errors: int = 0
    resumed: int = 0  # saved by earlier runs
    # Of this run, from when its first engine was ready.
    tokens: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0

    @property
    def remaining(self) -> int:
        return self.rows - self.done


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
        self.is_finished = False  # by an earlier run
        self.destination = Destination(config.output, config.format)
        self._config = config
        self._checkpoint = Checkpoint(self.destination.state)
        self._inputs = self._find_inputs()
        self._identity = identify(config, self._inputs, self.destination.format)
        scratch_folder = stack.enter_context(self._checkpoint.scratch())
        self._row_store = stack.enter_context(closing(RowStore(scratch_folder)))
        self._ingest = Ingest(self._row_store, config)
        self._owns_checkpoint = False  # whether the one on disk is this job's, and unfinished
        try:
            self._check_earlier_run()
        except ConfigError:
            if not config.overwrite:
                raise

    def read(self) -> list[str]:
        """Returns notices about the input."""
        self._ingest.read(self._inputs)
        refused = self._ingest.num_refused
        self.tally = Tally(self._row_store.num_rows, done=refused, errors=refused)
        notices = self._restore() if self._owns_checkpoint else []
        self.tally.resumed = self.tally.done - refused
        return self._ingest.notices + notices

    def run(self) -> Iterator[Tally]:
        """Needs Ray. Yields after each save. Rows that a pass loses go into another pass."""
        from octavo.batch.pipeline import run_pass  # Ray must not be imported earlier

        tally = self.tally
        start_time = None
        passes_without_progress = 0
        while tally.remaining > 0:
            if passes_without_progress == _MAX_PASSES_WITHOUT_PROGRESS:
                raise EngineError("the engines' actors keep dying; Ray's logs say why")
            done_before = tally.done
            chunks = run_pass(self._row_store, tally.remaining, self._config)
            for results, tokens, engine_seconds in chunks:
                self._save(results)
                if start_time is None:
                    start_time = time.monotonic() - engine_seconds
                tally.tokens += tokens
                tally.seconds = time.monotonic() - start_time
                yield tally
            if tally.done == done_before:
                passes_without_progress += 1
            else:
                passes_without_progress = 0

    def write(self) -> None:
        schema = None
        if self.destination.format == "parquet":
            schema = output.parquet_schema(self._rows, self._ingest.kind, self._stored_types())
        rows = self._rows()
        for file, count in self.destination.parts(self.tally.rows):
            with file.writing(staging_folder=self._checkpoint.folder) as stream:
                if schema is None:
                    output.write_jsonl(stream, islice(rows, count))
                else:
                    output.write_parquet(stream, islice(rows, count), schema)
        counts = {"rows": self.tally.rows, "errors": self.tally.errors}
        self._checkpoint.finish(self._identity, counts)

    def _find_inputs(self) -> dict[str, File]:
        source = File.at(self._config.input)
        destination = self.destination
        if source == destination.place or source in destination.existing():
            raise ConfigError(f"{source} is both the input and the output")
        return find_inputs(source, excluded=[destination.place, destination.state])

    def _check_earlier_run(self) -> None:
        """Find out whether to resume, and raise if the output belongs to something else."""
        existing = self.destination.existing()
        advice = "Choose another output, or start again with --overwrite."
        manifest = self._checkpoint.manifest()
        if manifest is None:
            if existing:
                raise ConfigError(f"{existing[0]} exists, and is not from this job. {advice}")
            return
        reason = self._difference_from(manifest)
        if reason:
            place = self.destination.place
            raise ConfigError(f"{place} belongs to another job; {reason}. {advice}")

        counts = manifest["finished"]
        if counts is None:
            self._owns_checkpoint = True  # even with `overwrite`: the same command must resume
            return
        num_rows = counts["rows"]
        is_output_whole = all(file in existing for file, _ in self.destination.parts(num_rows))
        if is_output_whole and not self._config.overwrite:
            self.is_finished = True
            self.tally = Tally(num_rows, done=num_rows, errors=counts["errors"], resumed=num_rows)

    def _difference_from(self, manifest: Json) -> str | None:
        saved = manifest["identity"]
        if manifest["finished"] is not None:
            return difference(saved, self._identity)
        if "arithmetic" in manifest:
            arithmetic = arithmetic_of(self._config.engine_config())
            rounding = rounding_difference(manifest["arithmetic"], arithmetic)
            return difference(saved, self._identity) or rounding
        data_columns = self._config.data_columns
        if data_columns and set(data_columns) <= set(CHAT_COLUMNS):  # as Octavo 0.1.0 took them
            saved["settings"]["data_columns"] = data_columns
        return difference(saved, self._identity)

    def _restore(self) -> list[str]:
        """Take the results of earlier runs. Returns notices about those that must run again."""
        end = min(self._ingest.first_changed_row, self.tally.rows + 1)
        num_damaged = 0
        num_outdated = 0
        for results, is_verified in self._checkpoint.saved():
            if results is None:
                num_damaged += 1
            elif is_verified:
                self._add_results(results)
            else:
                numbers = pc.field("number")
                usable = results.filter((numbers >= 1) & (numbers < end))
                num_outdated += len(results) - len(usable)
                self._add_results(usable)

        notices = []
        if num_damaged:
            notices.append(f"{num_damaged:,} saved file(s) are damaged. Their rows run again.")
        if num_outdated:
            notices.append(
                f"{num_outdated:,} saved result(s) are left out: an earlier Octavo read the input"
                f" differently from row {end} on."
            )
        return notices

    def _save(self, results: pa.Table) -> None:
        if not self._owns_checkpoint:  # only now, so that a job that cannot start replaces nothing
            for file in self.destination.existing():
                file.delete()
            self._checkpoint.start(self._identity, arithmetic_of(self._config.engine_config()))
            self._owns_checkpoint = True
        self._checkpoint.save(results)
        self._add_results(results)

    def _add_results(self, results: pa.Table) -> None:
        for result in results.to_pylist():
            is_new = self._row_store.add_result(**result)
            if is_new:
                self.tally.done += 1
                if result["failed"]:
                    self.tally.errors += 1

    def _rows(self) -> Iterator[Json]:
        kind = self._ingest.kind
        return (output.output_row(row, result, kind) for row, result in self._row_store.rows())

    def _stored_types(self) -> dict[str, pa.DataType]:
        """If the inputs are all Parquet, the types on which they agree, by output column."""
        types_by_name: defaultdict[str, set[pa.DataType]] = defaultdict(set)
        for file in self._inputs.values():
            schema = stored_schema(file)
            if schema is None:
                return {}
            for column in schema:
                types_by_name[column.name].add(column.type)
        config = self._config
        rename = partial(canonical_name, data_columns=config.data_columns, task=config.task)
        return {
            passed_name(rename(name), self._ingest.kind): types.pop()
            for name, types in types_by_name.items()
            if len(types) == 1
        }
