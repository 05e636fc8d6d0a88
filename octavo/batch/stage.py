"""The Ray Data stage that holds an engine, for a job's chunks or for a user's own Dataset."""

import asyncio
import json
import logging
import os
import time
import uuid
import warnings
from collections import Counter
from functools import partial
from typing import Any, NoReturn

import pyarrow as pa
from ray.data import Dataset
from ray.exceptions import RayError

from octavo.batch.columns import CHAT_COLUMNS, TASK_COLUMNS, canonical
from octavo.batch.config import StageConfig
from octavo.batch.engines import Engines
from octavo.batch.reservations import actor_options
from octavo.batch.results import RESULT_TYPES, Json, error_result, passed_name
from octavo.batch.row_requests import given_id, native_request, options_of, prompt_of, row_key
from octavo.batch.settings import SETTINGS
from octavo.batch.worker import BrokenEngineError, Worker
from octavo.cluster.config.options import ENGINE_KEYS
from octavo.engine.errors import ConfigError, EngineError, InvalidRequestError
from octavo.engine.ranks.hosts import Hosts
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.vllm_options import without_vllm_options
from octavo.records.record import column_key
from octavo.replicas.serve import ray_internals
from octavo.replicas.serve.launchers import OtherNodes
from octavo.replicas.serve.placement import Placement, sharing_host_memory

logger = logging.getLogger("octavo")

_DATASET_CHUNK_ROWS = 128
_SILENCE_TIMEOUT_S = 10  # after which another node of an engine counts as lost


def map_dataset(
    dataset: Dataset,
    model: str | os.PathLike[str],
    sampling_params: SamplingParams | None = None,
    **options: Any,
) -> Dataset:
    """Add a batch job's result columns to each row. Like any Dataset, the result is lazy.

    `options` are `task`, `column`, `data_columns`, `chat`, `pooling`, `replicas`,
    `cpus_per_replica`, `nodes_per_replica` and those of `LLM`.
    """
    options = without_vllm_options(options)
    engine = {name: options.pop(name) for name in options.keys() & ENGINE_KEYS}
    sampling = _non_default_settings(sampling_params or SamplingParams())
    config = StageConfig.parse(
        options | {"model": os.fspath(model), "sampling": sampling, "engine": engine}
    )
    _warn_of_settings(dataset, config)
    # Ray gives an engine whole blocks, and returns a block only when all of it is done.
    chunks = dataset.repartition(target_num_rows_per_block=_DATASET_CHUNK_ROWS)
    engines = Engines.on_cluster(config)
    options = engines.options(_DATASET_CHUNK_ROWS)
    if engines.placement.num_nodes > 1:
        ray_internals.ask_only_per_actor(chunks)
        options |= ray_internals.options_per_actor(partial(actor_options, engines.placement))
    with warnings.catch_warnings(action="ignore"):  # those options have no other spelling yet
        return chunks.map_batches(
            RowStage, fn_constructor_args=[config, engines.placement], **options
        )


def _warn_of_settings(dataset: Dataset, config: StageConfig) -> None:
    """Only if its columns are known without running it."""
    keys = set(map(column_key, dataset.columns(fetch_if_missing=False) or ()))
    settings = keys.intersection(TASK_COLUMNS[config.task] + CHAT_COLUMNS)
    names = sorted(settings.difference(config.data_columns))
    if names:
        logger.warning("warning: the columns %s act as settings; see data_columns", names)


def _non_default_settings(params: SamplingParams) -> dict[str, Any]:
    defaults = SamplingParams()
    return {
        name: getattr(params, name)
        for name in SETTINGS
        if getattr(params, name) != getattr(defaults, name)
    }


class RowStage:
    """For a user's Dataset: takes and returns whole rows."""

    def __init__(self, config: StageConfig, placement: Placement) -> None:
        self._config = config
        self._seed = config.engine_config().seed
        self._worker = _start_worker(config, placement)

    async def __call__(self, rows: pa.Table) -> Any:
        results = await asyncio.gather(*map(self._result, rows.to_pylist()))
        task = self._config.task
        columns = {passed_name(name, task): rows[name] for name in rows.column_names}
        if "prompt_logprobs" in self._config.data_columns and "prompt_logprobs" in columns:
            columns["input_prompt_logprobs"] = columns["prompt_logprobs"]
        for name, data_type in RESULT_TYPES[task].items():
            columns[name] = pa.array([result.get(name) for result in results], data_type)
        yield pa.table(columns)

    async def _result(self, row: Json) -> Json:
        row = canonical(row, self._config.data_columns, self._config.task)
        row_id = given_id(row)
        # A Dataset's rows are unordered, so one without an id cannot be named by its number.
        key = uuid.uuid4().hex if row_id is None else row_key(row_id, self._seed)
        try:
            prompt = prompt_of(row, self._config)
            options = options_of(row, prompt, self._config)
            request = native_request(prompt, options, key, from_arrow=True)
        except InvalidRequestError as error:
            return error_result(error, self._config.task)
        return await self._worker.run(request, Counter())


class ChunkStage:
    """For a job: takes a chunk of row requests, and returns one row with all their results.

    Ray is told to drop chunks that raise, so an error that must end the job is returned as data.
    """

    def __init__(self, config: StageConfig, placement: Placement) -> None:
        self._worker: Worker | None = None
        try:
            self._worker = _start_worker(config, placement)
        except (ConfigError, EngineError) as error:
            self._failure = str(error)
        self._ready_at = time.monotonic()

    async def __call__(self, chunk: pa.Table) -> Any:
        tokens = Counter[str]()
        try:
            if self._worker is None:
                raise BrokenEngineError(self._failure)
            runs = [self._worker.run(request, tokens) for request in chunk["request"].to_pylist()]
            results = await asyncio.gather(*runs)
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


def _start_worker(config: StageConfig, placement: Placement) -> Worker:
    engine = sharing_host_memory(config.engine_config(), placement.cpus)
    if placement.num_nodes == 1:
        return Worker(config, engine)
    others = OtherNodes(config.engine_config(), placement, _SILENCE_TIMEOUT_S)

    def launch() -> Hosts:
        if not others.are_reachable():  # this waits far less than a launch would
            _exit_for_lost_node()
        try:
            return others.launch()
        except RayError:
            _exit_for_lost_node()

    try:
        return Worker(config, engine, launch)
    except EngineError:
        if not others.are_reachable():
            _exit_for_lost_node()
        raise


def _exit_for_lost_node() -> NoReturn:
    """An engine that lacks a node is as lost as if it were this one, and Ray Data must know."""
    logger.warning("Another node of this engine is lost, so its actor ends.")
    os._exit(1)
