"""Made-up steps, run before any request: they compile kernels, measure memory and check results."""

import math
from dataclasses import replace

import numpy as np
import torch

from octavo.engine.errors import ConfigError
from octavo.engine.layers.attention import SelfAttention
from octavo.engine.models.pooled import PooledModel
from octavo.engine.pooling import Readout
from octavo.engine.request import Request
from octavo.engine.runtime.runner import Runner
from octavo.engine.runtime.shared_prefixes import MIN_SPANS
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.step import MAX_DRAFTED_PER_STEP, NULL_BLOCK, RowSetup, Span, Spans, StepPlan
from octavo.engine.structured import StructuredOutputsParams
from octavo.kernels import conformance
from octavo.kernels.recurrence import RecurrentState

_EVERY_KERNEL = SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
_PLAIN = SamplingParams(temperature=0)
_CHECKED_SPANS = 3  # not a graph's size, so padding is checked too
_CHECKED_LENGTH = 12  # too long for the tile of decoding


def compile_kernels(runner: Runner) -> None:
    tuned_gpu = runner.device.type == "cuda" and runner.kernels.capturable
    max_length = runner.rows.max_length
    for wanted in runner.kernels.span_lengths if tuned_gpu else (2,):
        length = min(wanted, max_length)
        end = max_length if tuned_gpu else length  # only a long context is split among programs
        setup = _setup(runner, 0, end, _EVERY_KERNEL, encoder_length=length)
        plan = StepPlan(Spans.of([_span(0, end - length, end, samples=1)]), [setup])
        _run(runner, _with_adapter(runner, plan, rank=1))
    if tuned_gpu and runner.rows.count >= MIN_SPANS:  # from then on, attention may share prefixes
        rows = range(MIN_SPANS)
        setups = [_setup(runner, row, max_length, _PLAIN, encoder_length=1) for row in rows]
        spans = [_span(row, max_length - 1, max_length, samples=0) for row in rows]
        _run(runner, StepPlan(Spans.of(spans), setups))
    if tuned_gpu and (runner.expert_layers or runner.weights.encodings()):
        _run(runner, _largest_plan(runner, max_logprobs=1))  # for the tiles of many rows


def run_largest_steps(runner: Runner, max_logprobs: int) -> None:
    """As many rows and tokens as a step can have, with every option that takes memory."""
    plan = _largest_plan(runner, max_logprobs)
    _run(runner, plan)
    beams = [replace(setup, num_candidates=1) for setup in plan.setups]
    _run(runner, replace(plan, setups=beams))


def check_kernels(runner: Runner, batch_invariant: bool) -> None:
    for case, setup in _checks_of(runner, batch_invariant):
        try:
            conformance.check(case, runner.kernels, setup)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a kernel that does not compile has the same remedy
            raise ConfigError(
                f"the {case!r} kernel does not match the reference on {runner.device}. Use"
                f" kernel_backend='reference' (--kernel-backend reference).\n{error}"
            ) from error


def _checks_of(runner: Runner, batch_invariant: bool) -> list[tuple[str, conformance.Setup]]:
    """Attention is checked in each shape that a layer has."""
    layout = runner.cache_layout
    first, *others = dict.fromkeys(layout.kv_shapes.values())
    setup = conformance.Setup(runner.model.heads, first, runner.dtype, runner.device)
    if layout.state_shapes:  # recurrent layers are all alike
        setup = replace(setup, state=next(iter(layout.state_shapes.values())))
    cases = _cases_of(runner, batch_invariant)
    attention = [case for case in cases if case.startswith("attention")]
    checks = [(case, setup) for case in cases]
    return checks + [(case, replace(setup, shape=shape)) for shape in others for case in attention]


def _cases_of(runner: Runner, batch_invariant: bool) -> list[str]:
    cases = list(conformance.ESSENTIAL_CASES)
    if batch_invariant:
        cases += conformance.INVARIANT_CASES
    if runner.expert_layers:
        cases += conformance.EXPERT_CASES
    if runner.cache_layout.state_shapes:
        cases += conformance.RECURRENT_CASES
    mixers = (block.attention for block in runner.model.decoder.blocks)
    if any(isinstance(each, SelfAttention) and each.spec.sinks is not None for each in mixers):
        cases += conformance.SINK_CASES
    if runner.cache_dtype != runner.dtype:
        cases += conformance.FP8_CACHE_CASES
    for encoding in sorted(runner.weights.encodings()):
        cases += conformance.PACKED_CASES[encoding]
    return cases


def check_graphs(runner: Runner) -> None:
    """A decoding and a mixed step at the end of a few blocks of random KV and states."""
    num_groups = len(runner.cache_groups)
    num_blocks = len(runner.caches[0].keys) - 1
    length = min(_CHECKED_LENGTH, runner.rows.max_length)
    width = math.ceil(length / runner.rows.block_size)
    count = min(_CHECKED_SPANS, runner.rows.count, num_blocks // (num_groups * width))
    if count == 0:  # hardly a request fits in such a cache
        return
    tables = 1 + np.arange(count * num_groups * width).reshape(count, num_groups, width)
    used = slice(1, 1 + tables.size)
    generator = torch.Generator(runner.device).manual_seed(0)
    for cache in runner.caches:
        for blocks in (cache.keys[used], cache.values[used]):
            blocks.copy_(torch.randn(blocks.shape, generator=generator, device=runner.device))
    setups = []
    for row in range(count):
        setup = _setup(runner, row, length, _PLAIN, encoder_length=length)
        setups.append(replace(setup, block_tables=tables[row].tolist(), encode=False))
    for state in runner.layer_caches:
        if isinstance(state, RecurrentState):
            for slots in (state.histories[: count + 1], state.matrices[: count + 1]):
                slots.copy_(torch.randn(slots.shape, generator=generator, device=runner.device))
    # No state is written, since each plan runs twice.
    decodes = [Span(row, length - 1, length, state_from=row + 1) for row in range(count)]
    chunk = decodes[0]._replace(start=length // 4)
    for spans in (decodes, [chunk, *decodes[1:]]):
        _compare_with_eager(runner, StepPlan(Spans.of(spans), setups))


def _compare_with_eager(runner: Runner, plan: StepPlan) -> None:
    assert runner.graphs is not None
    num_tokens = plan.spans.lengths.sum()
    replayed = runner.forward(plan)[:num_tokens].float().clone()
    # Padding changes which matrix product runs, so rounding differs a little. That may flip a near
    # tie between experts, which differs a lot, so with them both passes are padded.
    shape = runner.graphs.shape_for(plan.spans) if runner.expert_layers else None
    batch = runner.rows.batch(plan.spans, shape)
    eager = runner.model.forward(batch, runner.layer_caches)[:num_tokens].float()
    tolerance = 1e-3 if runner.dtype == torch.float32 else 0.1
    is_close = (replayed - eager).norm() <= tolerance * eager.norm()  # false for NaN too
    if not is_close:
        raise ConfigError(
            f"CUDA graphs do not match eager execution on {runner.device}. Use enforce_eager=True"
            " (--enforce-eager), or kernel_backend='reference' (--kernel-backend reference)."
        )


def _run(runner: Runner, plan: StepPlan) -> None:
    if runner.generates:
        runner.launch(plan)()
    if isinstance(runner.model, PooledModel):
        for per_token in (False, True):
            runner.launch(_as_pooling(plan, per_token))()


def _as_pooling(plan: StepPlan, per_token: bool) -> StepPlan:
    """The same spans, which read all their positions and no logits."""
    spans = plan.spans
    setups = []
    for setup in plan.setups:
        request = replace(setup.request, readout=Readout(0, len(setup.token_ids), per_token))
        setups.append(replace(setup, request=request))
    spans = spans._replace(samples=np.zeros_like(spans.samples), score_until=spans.score_from)
    return replace(plan, spans=spans, setups=setups, masks=[])


def _largest_plan(runner: Runner, max_logprobs: int) -> StepPlan:
    most = min(max_logprobs, runner.vocab_size)
    params = replace(
        _EVERY_KERNEL,
        logprobs=most,
        prompt_logprobs=most,
        logprobs_mode="processed_logprobs",
        return_logits=True,
        structured_outputs=StructuredOutputsParams(json_object=True),
    )
    rows = runner.rows
    count = min(rows.count, runner.token_budget)
    # Where one row differs, the sampler copies the logits of all the others. So the last is plain.
    num_demanding = max(count - 1, 1)
    most_samples = min(count + MAX_DRAFTED_PER_STEP, runner.token_budget)
    samples = [*_shares(most_samples, num_demanding, rows.max_length), 1]
    scores_left = 2 * runner.slice_rows  # no more are ever on the device at once
    spans = []
    setups = []
    for row, share in enumerate(_shares(runner.token_budget, count, rows.max_length)):
        length = max(share, samples[row])
        # The first has the longest context, and the longest input for an encoder.
        end = rows.max_length if row == 0 else length
        num_scored = min(length, scores_left)
        scores_left -= num_scored
        span = _span(row, end - length, end, samples[row])
        spans.append(span._replace(score_until=span.start + num_scored))
        own_params = params if row < num_demanding else _PLAIN
        setups.append(_setup(runner, row, end, own_params, encoder_length=end))
    num_guided = sum(samples[:num_demanding])
    masks = np.full((num_guided, math.ceil(runner.vocab_size / 8)), 0xFF, np.uint8)
    plan = StepPlan(Spans.of(spans), setups, masks=[masks])
    return _with_adapter(runner, plan)


def _shares(total: int, count: int, most: int) -> list[int]:
    """As even as they can be."""
    return [min((total + index) // count, most) for index in range(count)]


def _with_adapter(runner: Runner, plan: StepPlan, rank: int | None = None) -> StepPlan:
    """Such a step also runs every kernel that a plain one does."""
    if not runner.adapters.enabled:
        return plan
    setups = [replace(setup, adapter_slot=0) for setup in plan.setups]
    return replace(plan, setups=setups, adapters={0: runner.adapters.blank(rank)})


def _span(row: int, start: int, end: int, samples: int) -> Span:
    """It scores its tokens, and writes no KV."""
    return Span(
        row, start, end, write_from=end, score_from=start, score_until=end - 1, samples=samples
    )


def _setup(
    runner: Runner, row: int, length: int, params: SamplingParams, encoder_length: int
) -> RowSetup:
    """A prompt that lives in the null block."""
    token_ids = [(row + position) % runner.vocab_size for position in range(length)]
    request = Request("", token_ids, params, seed=0)
    if runner.rows.has_encoder:
        request.encoder_token_ids = token_ids[:encoder_length]
    table = [NULL_BLOCK] * math.ceil(length / runner.rows.block_size)
    return RowSetup(
        row,
        request,
        seed=0,
        token_ids=token_ids,
        stop_token_ids=frozenset(),
        block_tables=[table] * len(runner.cache_groups),
        encode=runner.rows.has_encoder,
    )
