"""The Ray Data stage that holds an engine, for a job's chunks or for a user's own Dataset."""

import asyncio
import json
import os
import time
import uuid
from collections import Counter
from dataclasses import fields
from typing import Any

import pyarrow as pa
import ray
from ray.data import Dataset

from octavo.batch.config import StageConfig
from octavo.batch.engines import Engines
from octavo.batch.results import RESULT_TYPES, Json, error_result, passed_name
from octavo.batch.row_requests import canonical, given_id, native_order, row_key
from octavo.batch.worker import BrokenEngineError, Worker
from octavo.cluster.config.options import ENGINE_KEYS
from octavo.engine.errors import ConfigError, EngineError, InvalidRequestError
from octavo.engine.sampling_params import SamplingParams
from octavo.replicas.serve.placement import sharing_host_memory

_DATASET_CHUNK_ROWS = 128


def map_dataset(
    dataset: Dataset,
    model: str | os.PathLike[str],
    sampling_params: SamplingParams | None = None,
    **options: Any,
) -> Dataset:
    """Add a batch job's result columns to each row. Like any Dataset, the result is lazy.

    `options` are `task`, `column`, `chat`, `replicas`, `cpus_per_replica` and those of `LLM`.
    """
    engine = {name: options.pop(name) for name in options.keys() & ENGINE_KEYS}
    params, defaults = sampling_params or SamplingParams(), SamplingParams()
    sampling = {
        field.name: getattr(params, field.name)
        for field in fields(params)
        if getattr(params, field.name) != getattr(defaults, field.name)
    }
    config = StageConfig.parse(
        options | {"model": os.fspath(model), "sampling": sampling, "engine": engine}
    )
    # Ray gives an engine whole blocks, and returns a block only when all of it is done.
    chunks = dataset.repartition(target_num_rows_per_block=_DATASET_CHUNK_ROWS)
    return chunks.map_batches(
        RowStage,
        fn_constructor_args=[config],
        **Engines.on_cluster(config).options(_DATASET_CHUNK_ROWS),
    )


class RowStage:
    """Takes and returns whole rows."""

    def __init__(self, config: StageConfig) -> None:
        self._config = config
        self._seed = config.engine_config().seed
        self._worker = _start_worker(config)

    async def __call__(self, rows: pa.Table) -> Any:
        results = await asyncio.gather(*map(self._result, rows.to_pylist()))
        task = self._config.task
        columns = {passed_name(name, task): rows[name] for name in rows.column_names}
        for name, kind in RESULT_TYPES[task].items():
            columns[name] = pa.array([result.get(name) for result in results], kind)
        yield pa.table(columns)

    async def _result(self, row: Json) -> Json:
        row = canonical(row)
        row_id = given_id(row)  # a Dataset's rows have no order to name them by
        key = uuid.uuid4().hex if row_id is None else row_key(row_id, self._seed)
        try:
            order = native_order(row, key, self._config)
        except InvalidRequestError as error:
            return error_result(error, self._config.task)
        return await self._worker.run(order, Counter())


class ChunkStage:
    """Takes a job's numbered orders, and returns one row with their results and a report.

    A job lets Ray drop the chunks that raise, so what must end the job is reported instead.
    """

    def __init__(self, config: StageConfig) -> None:
        self._worker: Worker | None = None
        try:
            self._worker = _start_worker(config)
        except (ConfigError, EngineError) as error:
            self._failure = str(error)
        self._ready_at = time.monotonic()

    async def __call__(self, chunk: pa.Table) -> Any:
        tokens = Counter[str]()
        try:
            if self._worker is None:
                raise BrokenEngineError(self._failure)
            orders = chunk["order"].to_pylist()
            results = await asyncio.gather(*(self._worker.run(order, tokens) for order in orders))
        except BrokenEngineError as error:
            yield pa.table({"failure": [str(error)]})
            return
        report = {
            "number": chunk["number"].to_pylist(),
            "result": [json.dumps(result, separators=(",", ":")) for result in results],
            "failed": [result["error"] is not None for result in results],
            "tokens": json.dumps(tokens),
            "engine_seconds": time.monotonic() - self._ready_at,
        }
        yield pa.Table.from_pylist([report])


def _start_worker(config: StageConfig) -> Worker:
    cpus = ray.get_runtime_context().get_assigned_resources()["CPU"]
    return Worker(config, sharing_host_memory(config.engine_config(), cpus))
