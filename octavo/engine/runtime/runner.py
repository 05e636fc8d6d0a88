"""Runs one step: encoder, decoder, output head, sampling. It never waits for the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.engine.cache_groups import CacheGroup, split_groups
from octavo.engine.layers.batch import Batch, LayerCache
from octavo.engine.layers.embedding import no_head
from octavo.engine.layers.experts import Experts
from octavo.engine.layers.predictor import Predictor
from octavo.engine.loading.loader import ModelFactory
from octavo.engine.loading.table import WeightTable
from octavo.engine.models.interface import Encoder, Model
from octavo.engine.models.pooled import PooledModel
from octavo.engine.runtime.adapter_slots import AdapterSlots
from octavo.engine.runtime.graphs import StepGraphs, most_graphed_tokens
from octavo.engine.runtime.host_cache import HostCaches
from octavo.engine.runtime.kv_cache import CacheLayout, Pages, copy_blocks
from octavo.engine.runtime.pooling import Pooler
from octavo.engine.runtime.prediction import Prediction
from octavo.engine.runtime.replays import StepReplays
from octavo.engine.runtime.rows import Rows, expand
from octavo.engine.runtime.sampler import Sampler
from octavo.engine.runtime.scoring import DeviceScores, score_tokens
from octavo.engine.runtime.transfer import download, upload, upload_indices
from octavo.engine.scores import TokenScores
from octavo.engine.step import FAILED, Candidates, Spans, StepPlan, StepResult
from octavo.kernels.interface import CacheShape, Recorder

_LOGITS_PER_SLICE = {"cpu": 2**22, "cuda": 2**26}
# Up to these many tokens, a step mostly waits for its weights. The GPU's figure is an estimate.
_FREE_ON_A_CPU = 6
_FREE_ON_A_GPU = 128
_FIXED_WORK = 2**24  # a step's Python, in a CPU's multiply-adds; only a tiny model feels it


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Triton kernels, events and graphs go to the current GPU, wherever their tensors are."""
    current_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with torch.inference_mode(), current_device:
        yield


class _Samples(NamedTuple):
    """The tensors to download about a step's sampled positions. What nobody wants is empty."""

    token_ids: Sequence[Tensor] = ()
    scores: Sequence[Tensor] = ()
    logits: Sequence[Tensor] = ()
    candidates: Sequence[Tensor] = ()


class Runner:
    def __init__(
        self,
        factory: ModelFactory[Model],
        model: Model,
        weights: WeightTable,
        adapters: AdapterSlots,
        *,
        vocab_size: int,
        num_rows: int,
        token_budget: int,
        block_size: int,
        cache_dtype: torch.dtype,
        has_state_per_row: bool = False,
        predictor: Predictor | None = None,
    ) -> None:
        device = factory.device
        self.factory = factory
        self.kernels = factory.kernels
        self.group = factory.group
        self.adapters = adapters
        self.vocab_size = vocab_size
        self.token_budget = token_budget
        self.dtype = factory.dtype
        self.cache_dtype = cache_dtype
        self.device = device
        self.cache_shape = CacheShape(block_size, model.kv_heads, model.head_dim)
        self.cache_groups: list[CacheGroup] = []
        self.caches: list[Pages] = []
        self.layer_caches: list[LayerCache] = []  # views of `caches`, or recurrent states
        self.host = HostCaches()
        self.draft: Runner | None = None  # of a draft model, which shares rank 0's memory
        self.graphs: StepGraphs | StepReplays | None = None
        self.set_model(model, weights)
        self.cache_layout = CacheLayout(
            self.kernels,
            model.decoder.blocks + ([] if predictor is None else predictor.decoder.blocks),
            self.cache_shape,
            cache_dtype,
            max_length=model.max_length,
            num_rows=num_rows,
            has_state_per_row=has_state_per_row,
        )
        self.rows = Rows(num_rows, model.max_length, block_size, vocab_size, device)
        self.rows.has_token_types = isinstance(model, PooledModel) and model.spec.is_encoder
        self._pooler = Pooler(num_rows, device)
        self._sampler = Sampler(self.kernels, num_rows, vocab_size, self.rows.token_ids)
        self._prediction = None
        if predictor is not None:
            self._prediction = Prediction(
                predictor, self.rows, self._sampler, self.group, self.dtype
            )
        self._prompt_top_k = np.zeros(num_rows, np.int32)
        self._returns_logits = np.zeros(num_rows, np.bool_)
        self.slice_rows = max(1, _LOGITS_PER_SLICE[device.type] // vocab_size)

    @property
    def free_tokens(self) -> int:
        """A step of this many takes little longer than a step of one."""
        if self.device.type == "cuda":
            return _FREE_ON_A_GPU
        return _FREE_ON_A_CPU + min(_FIXED_WORK // self.weights.count_parameters(), 10)

    @property
    def generates(self) -> bool:
        return self.model.head is not no_head

    @property
    def expert_layers(self) -> list[Experts]:
        return [block.experts for block in self.model.decoder.blocks if block.experts is not None]

    def set_model(self, model: Model, weights: WeightTable) -> None:
        """One that `factory` has built. Graphs and loaded adapters go with the one before."""
        self.drop_graphs()
        self.model = model
        self.weights = weights
        self.adapters.attach(weights.lora_sites())
        self._encoder = model if isinstance(model, Encoder) else None

    def allocate_cache(self, num_kv_blocks: int) -> None:
        """Take the memory of that many blocks of every layer, for all cache groups to share."""
        layout = self.cache_layout
        groups = split_groups(layout.groups, num_kv_blocks, self.rows.block_size, self.token_budget)
        self.cache_groups = groups
        self._set_caches([], [])  # the old ones go first: there may be no room for both
        self.host.free()
        self._set_caches(*layout.allocate(groups, num_kv_blocks, self.device))
        if num_kv_blocks:
            self.host.allocate(self.caches, self.layer_caches)
        self.rows.make_tables(groups, has_states=bool(layout.state_shapes))

    def capture_graphs(self) -> None:
        """They hold the addresses of the cache and of the LoRA banks, so those come first."""
        sites = self.weights.lora_sites().values()  # the blocks' projections, but for experts
        num_shares = len(self.model.decoder.blocks) * self.group.size
        num_weights = sum(site.inputs * site.outputs for site in sites)
        num_weights += sum(experts.weights_per_token for experts in self.expert_layers)
        largest_step = min(self.token_budget, self.rows.count * self.rows.max_length)
        most_tokens = most_graphed_tokens(num_weights // num_shares, largest_step)
        # Not a method of the runner: a reference cycle would keep its memory after it is dropped.
        forward = partial(self.model.forward, caches=self.layer_caches)
        self.graphs = StepGraphs(forward, self.rows, most_tokens, self.adapters.enabled)
        self.graphs.capture()

    def record_steps(self) -> None:
        """If the backend can. A recording holds no collective, so it is for one rank."""
        if isinstance(self.kernels, Recorder) and self.group.size == 1:
            forward = partial(self.model.forward, caches=self.layer_caches)
            self.graphs = StepReplays(forward, self.kernels, self.rows, self.adapters.enabled)

    def free_graphs(self) -> None:
        """From any thread. No CUDA graph can run afterwards, unless they are captured again."""
        if self.graphs is not None:
            self.graphs.free()

    def drop_graphs(self) -> None:
        """With their buffers. Steps then run eagerly."""
        self.free_graphs()
        self.graphs = None

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Start the step. Calling the result waits for it."""
        with running_on(self.device):
            self._prepare(plan)
            drafts = []
            if self._prediction is not None and plan.spans.num_to_draft.any():
                drafts.append(self._prediction.propose(self.model, plan.spans))
            hidden = self._run_model(plan)
            samples = self._sample(hidden, plan.spans, plan.masks)
            if self._prediction is not None:
                self._prediction.follow(self.model, plan.spans, self._batch(plan), hidden)
            pooled, per_token = self._pooler.read(self.model, hidden, plan.spans)
            outputs = samples._asdict() | {
                "drafts": drafts,
                "pooled": pooled,
                "per_token": per_token,
                "prompt_logits": self._prompt_logits(hidden, plan.spans),
                "prompt_scores": chain.from_iterable(self._score_prompts(hidden, plan.spans)),
            }
            wait_for_arrays = download(outputs.values(), self.device, self.group)
        names = list(outputs)
        return lambda: _step_result(dict(zip(names, wait_for_arrays(), strict=True)))

    def forward(self, plan: StepPlan) -> Tensor:
        """The hidden states of the plan's tokens, perhaps followed by padding."""
        self._prepare(plan)
        return self._run_model(plan)

    def _set_caches(self, tensors: list[Pages], by_layer: list[LayerCache]) -> None:
        num_layers = len(self.model.decoder.blocks)
        self.caches = tensors
        self.layer_caches = by_layer[:num_layers]
        if self._prediction is not None:
            self._prediction.caches = by_layer[num_layers:]

    def _run_model(self, plan: StepPlan) -> Tensor:
        to_encode = [setup for setup in plan.setups if setup.encode]
        if self._encoder is not None and to_encode:
            self._encoder.encode(self.rows.encoder_batch(to_encode), self.layer_caches)

        if self.graphs is not None and not plan.slot_copies:
            shape = self.graphs.shape_for(plan.spans)
            if shape is not None:
                return self.graphs.run(plan, shape)
        return self.model.forward(self._batch(plan), self.layer_caches)

    def _batch(self, plan: StepPlan) -> Batch:
        batch = self.rows.batch(plan.spans, snapshots=plan.snapshots)
        if plan.slot_copies:
            batch = replace(batch, copies=self.rows.copies(plan.spans, plan.slot_copies))
        return batch

    def _prepare(self, plan: StepPlan) -> None:
        """Bring blocks, adapters and rows up to date."""
        self.host.store(plan)
        if plan.block_copies:
            copy_blocks(self.caches, plan.block_copies)
        self.host.load(plan)
        for slot, adapter in plan.adapters.items():
            if isinstance(self.graphs, StepReplays) and self.adapters.needs_new_bank(adapter):
                self.graphs.free()  # recordings skip the projections that had no bank
            self.adapters.load(slot, adapter)
        self.rows.update(plan)
        for setup in plan.setups:
            self._sampler.set_row(setup)
            self._pooler.set_row(setup)
            self._prompt_top_k[setup.row] = setup.request.params.prompt_logprobs or 0
            self._returns_logits[setup.row] = setup.request.params.return_logits

    def _sample(self, hidden: Tensor, spans: Spans, masks: list[np.ndarray]) -> _Samples:
        if not spans.samples.any():
            return _Samples()
        # The positions that the new tokens will have, each chosen by the one before it.
        rows, positions = expand(spans.rows, spans.ends - spans.samples + 1, spans.samples)
        last_tokens = np.repeat(spans.offsets, spans.samples) + positions - 1
        indices, row_of, position_of = upload_indices(self.device, last_tokens, rows, positions)
        logits = self.model.head(hidden[indices])
        wanted = np.flatnonzero(self._returns_logits[rows])
        # Copied first, because the sampler edits logits in place.
        returned = [logits[upload(wanted, self.device)]] if wanted.size else []
        sampled = self._sampler.sample(logits, rows, positions, masks)
        self.group.broadcast(sampled.token_ids)  # a GPU's sums may round differently on each rank
        self.rows.token_ids[row_of, position_of] = sampled.token_ids.int()
        token_ids = torch.where(sampled.finite, sampled.token_ids, FAILED)
        return _Samples([token_ids], sampled.scores or (), returned, sampled.candidates)

    def _score_prompts(self, hidden: Tensor, spans: Spans) -> Iterator[DeviceScores]:
        counts = spans.score_until - spans.score_from
        if not counts.any():
            return
        rows, positions = expand(spans.rows, spans.score_from, counts)
        tokens = positions + np.repeat(spans.offsets, counts)
        indices, row_of, next_position = upload_indices(self.device, tokens, rows, positions + 1)
        targets = self.rows.token_ids[row_of, next_position].split(self.slice_rows)
        top_k = int(self._prompt_top_k[rows].max())
        for logits, token_ids in zip(self._logits(hidden, indices), targets, strict=True):
            yield score_tokens(self.kernels, logits, token_ids, top_k)

    def _prompt_logits(self, hidden: Tensor, spans: Spans) -> Iterable[Tensor]:
        if not spans.returns_logits.any():
            return ()
        tokens = np.flatnonzero(np.repeat(spans.returns_logits, spans.lengths))
        return self._logits(hidden, upload(tokens, self.device))

    def _logits(self, hidden: Tensor, indices: Tensor) -> Iterator[Tensor]:
        """Slice by slice, so that the device's memory does not grow with a prompt's length."""
        for part in indices.split(self.slice_rows):
            yield self.model.head(hidden[part])


def _step_result(arrays: dict[str, list[np.ndarray]]) -> StepResult:
    def joined(name: str) -> np.ndarray | None:
        slices = arrays[name]
        if len(slices) > 1:
            return np.concatenate(slices)
        return slices[0] if slices else None

    prompt_scores = None
    scored = arrays["prompt_scores"]  # the fields of one slice, and then those of the next
    if scored:
        width = len(DeviceScores._fields)
        prompt_scores = TokenScores(*(np.concatenate(scored[i::width]) for i in range(width)))
    return StepResult(
        token_ids=arrays["token_ids"][0].tolist() if arrays["token_ids"] else [],
        scores=TokenScores(*arrays["scores"]) if arrays["scores"] else None,
        candidates=Candidates(*arrays["candidates"]) if arrays["candidates"] else None,
        prompt_scores=prompt_scores,
        logits=joined("logits"),
        prompt_logits=joined("prompt_logits"),
        drafts=joined("drafts"),
        pooled=joined("pooled"),
        per_token=joined("per_token"),
    )
