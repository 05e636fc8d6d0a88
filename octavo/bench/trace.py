"""Traces in Mooncake's format, which has the times, lengths and shared prefixes of real traffic."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError, model_validator

from octavo.bench.load import Arrival
from octavo.bench.workloads import ORDINARY_IDS, Job
from octavo.engine.errors import ConfigError
from octavo.records.files import File
from octavo.records.reader import read_records
from octavo.records.record import Record, column_key

BLOCK_SIZE = 512


class TracedRequest(BaseModel):
    timestamp: float = Field(ge=0, allow_inf_nan=False)  # milliseconds
    input_length: int = Field(ge=1)
    output_length: int = Field(ge=0)
    hash_ids: list[Annotated[int, Field(ge=0)]]  # equal ids mean equal prefixes

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        expected = math.ceil(self.input_length / BLOCK_SIZE)
        if len(self.hash_ids) != expected:
            raise ValueError(
                f"{self.input_length} tokens need {expected} hash_ids, one for every {BLOCK_SIZE},"
                f" but there are {len(self.hash_ids)}"
            )
        return self

    def job(self, shrink: int) -> Job:
        """With every length divided by `shrink`. Each block's tokens are seeded by its id."""
        block_size = BLOCK_SIZE // shrink
        blocks = [
            np.random.default_rng(hash_id).integers(*ORDINARY_IDS, block_size)
            for hash_id in self.hash_ids
        ]
        length = math.ceil(self.input_length / shrink)
        new_tokens = max(math.ceil(self.output_length / shrink), 1)
        return Job(np.concatenate(blocks)[:length].tolist(), new_tokens)


def read_trace(path: Path, limit: int | None = None) -> list[TracedRequest]:
    """Its first `limit` requests, in order of time."""
    file = File.at(path)
    records = islice(read_records(file, ["hash_ids"], encoding=None), limit)
    requests = [_parse(record, file) for record in records]
    if not requests:
        raise ConfigError(f"{file} has no requests")
    return sorted(requests, key=lambda request: request.timestamp)


def arrivals_s(requests: Sequence[TracedRequest], speed: float) -> list[float]:
    first = requests[0].timestamp
    return [(request.timestamp - first) / 1000 / speed for request in requests]


def traced_arrivals(requests: Sequence[TracedRequest], speed: float, shrink: int) -> list[Arrival]:
    if BLOCK_SIZE % shrink:
        raise ConfigError(f"--shrink must be a power of two, so that it divides {BLOCK_SIZE}")
    jobs = [partial(request.job, shrink) for request in requests]
    return list(map(Arrival, arrivals_s(requests, speed), jobs))


def _parse(record: Record, file: File) -> TracedRequest:
    place = f"{file}, line {record.line}"
    if record.problem:
        raise ConfigError(f"{place}: {record.problem}")
    fields = {column_key(name): value for name, value in record.fields.items()}
    try:
        return TracedRequest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        raise ConfigError(": ".join([place, *map(str, first["loc"][:1]), cause])) from None
