"""One pass of a job's unsaved rows through Ray Data."""

import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import ray
from ray.data import DataContext, Datasource, ReadTask
from ray.data.block import BlockMetadata

from octavo.batch.config import StageConfig
from octavo.batch.engines import Engines
from octavo.batch.reservations import actor_options
from octavo.batch.row_store import Chunk, RowStore, read_chunk
from octavo.batch.stage import ChunkStage
from octavo.engine.errors import EngineError
from octavo.replicas.serve import ray_internals
from octavo.replicas.serve.placement import Placement, this_node


class Finished(NamedTuple):
    results: pa.Table  # as the checkpoint stores them
    tokens: Counter[str]
    engine_seconds: float  # since its engine was ready


def run_pass(row_store: RowStore, num_rows: int, config: StageConfig) -> Iterator[Finished]:
    """Chunks in the order they finish. Those that were on a lost node are left out."""
    engines = Engines.on_cluster(config)
    chunk_rows = engines.chunk_rows(num_rows)
    chunks = row_store.queue_unsaved(chunk_rows)
    _configure(DataContext.get_current())
    row_requests = ray.data.read_datasource(
        _Queue(chunks),
        override_num_blocks=len(chunks),
        compute=ray.data.TaskPoolStrategy(size=1 + engines.replicas // 32),
        num_cpus=0,
        # Only this node sees the row store, so the cluster needs no shared filesystem.
        label_selector=this_node(),
    )
    ray_internals.ask_only_per_actor(row_requests)
    # A restarting actor would keep its chunks until its node came back, which may be never.
    options = engines.options(chunk_rows) | {"max_restarts": 0}
    actors = _Actors(engines.placement)
    options |= ray_internals.options_per_actor(actors.next_options)
    with warnings.catch_warnings(action="ignore"):  # those options have no other spelling yet
        reports = row_requests.map_batches(
            ChunkStage, fn_constructor_args=[config, engines.placement], **options
        )
    # Ray Data gives up if a node is lost while its actor starts. The job then makes another pass.
    with suppress(ray.exceptions.RayActorError):
        for block in ray_internals.block_refs(reports):
            try:
                table = ray.get(block)
            except ray.exceptions.RayError:
                continue
            yield from map(_finished, table.to_pylist())
    actors.kill()


class _Actors:
    """The actors of a pass, whose GPUs the next pass needs.

    Ray Data only drops its handles to them. Once a chunk has failed, the error's traceback keeps
    those alive until Python collects it, and a driver that waits for a GPU may never do that.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._names: list[str] = []

    def next_options(self) -> dict[str, Any]:
        options = actor_options(self._placement)
        self._names.append(options["name"])
        return options

    def kill(self) -> None:
        for name in self._names:
            with suppress(ValueError):  # it has ended already
                ray.kill(ray.get_actor(name))


def _finished(report: dict[str, Any]) -> Finished:
    if report.get("failure"):
        raise EngineError(report["failure"])
    results = pa.table({name: report[name] for name in ("number", "result", "failed")})
    return Finished(results, Counter(json.loads(report["tokens"])), report["engine_seconds"])


def _configure(context: DataContext) -> None:
    context.max_errored_blocks = -1
    context.execution_no_progress_timeout_s = -1  # engines watch their own progress
    context.target_max_block_size = None  # a chunk is never split
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    ray_internals.silence_ray_data()


class _Queue(Datasource):
    def __init__(self, chunks: list[Chunk]) -> None:
        super().__init__()
        self._chunks = chunks

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        return [
            ReadTask(partial(_blocks, chunk), BlockMetadata(len(chunk.places), None, None, None))
            for chunk in self._chunks
        ]


def _blocks(chunk: Chunk) -> Iterable[pa.Table]:
    return [read_chunk(chunk)]
