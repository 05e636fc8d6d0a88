"""Made-up steps, run before any request: they compile kernels, measure memory and check results."""

import math
from dataclasses import replace

import torch

from octavo.engine.errors import ConfigError
from octavo.engine.request import Request
from octavo.engine.runtime.runner import Runner
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.step import MAX_DRAFTED_PER_STEP, NULL_BLOCK, RowSetup, Span, Spans, StepPlan
from octavo.kernels import conformance
from octavo.kernels.interface import RANK_TILE

_DEMANDING = SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
_CHECKED_SPANS = 3  # not a graph's size, so padding is checked too


def compile_kernels(runner: Runner) -> None:
    """On a GPU, each of these lengths picks another attention tile."""
    lengths = (1, 2, 33, 257) if runner.device.type == "cuda" else (2,)
    for length in lengths:
        _run(runner, _plan(runner, [min(length, runner.rows.max_length)], _DEMANDING))


def compile_lora_kernels(runner: Runner, max_rank: int) -> None:
    """Triton compiles them for each shape of projection and each padded rank; Numba only once."""
    if not runner.adapters.shapes():
        return
    plan = _plan(runner, [1], SamplingParams())
    setups = [replace(setup, adapter_slot=0) for setup in plan.setups]
    largest = max_rank if runner.device.type == "cuda" else 1
    for rank in range(1, largest + 1, RANK_TILE):
        _run(runner, replace(plan, setups=setups, adapters={0: runner.adapters.blank(rank)}))
    runner.adapters.clear()


def run_largest_step(runner: Runner) -> None:
    """As many rows and tokens as a step can have, all of them scored and sampled."""
    rows = runner.rows
    count = min(rows.count, runner.token_budget)
    lengths = [min(math.ceil(runner.token_budget / count), rows.max_length)] * count
    if rows.has_encoder:  # one input may overdraw the budget
        lengths[0] = rows.max_length
    _run(runner, _plan(runner, lengths, _DEMANDING, drafted=True))


def check_kernels(runner: Runner) -> None:
    setup = conformance.Setup(runner.model.heads, runner.cache_shape, runner.dtype, runner.device)
    for case in conformance.ESSENTIAL_CASES:
        try:
            conformance.check(case, runner.kernels, setup)
        except Exception as error:  # a kernel that does not compile has the same remedy
            raise ConfigError(
                f"the {case!r} kernel does not match the reference on {runner.device}. Use"
                f" kernel_backend='reference' (--kernel-backend reference).\n{error}"
            ) from error


def check_graphs(runner: Runner) -> None:
    """Decode the last slot of a few blocks of random KV, with the graph and then without."""
    num_groups = len(runner.cache_groups)
    num_blocks = len(runner.caches[0].keys) - 1
    count = min(_CHECKED_SPANS, runner.rows.count, num_blocks // num_groups)
    if count == 0:  # no request fits in such a cache
        return
    used = slice(1, 1 + count * num_groups)
    generator = torch.Generator(runner.device).manual_seed(0)
    for cache in runner.caches:
        cache.keys[used].normal_(generator=generator)
        cache.values[used].normal_(generator=generator)
    length = min(runner.rows.block_size, runner.rows.max_length)
    setups = []
    for row in range(count):
        tables = [[1 + row * num_groups + group] for group in range(num_groups)]
        setups.append(_setup(runner, row, length, SamplingParams(), tables))
    plan = StepPlan(Spans.of([Span(row, length - 1, length) for row in range(count)]), setups)

    replayed = runner.forward(plan)[:count].float().clone()
    eager = runner.model.forward(runner.rows.batch(plan.spans), runner.layer_caches).float()
    # Padding changes which matrix product runs, so rounding differs a little.
    tolerance = 1e-3 if runner.dtype == torch.float32 else 0.1
    is_close = (replayed - eager).norm() <= tolerance * eager.norm()  # false for NaN too
    if not is_close:
        raise ConfigError(
            f"CUDA graphs do not match eager execution on {runner.device}. Use enforce_eager=True"
            " (--enforce-eager), or kernel_backend='reference' (--kernel-backend reference)."
        )


def _run(runner: Runner, plan: StepPlan) -> None:
    wait = runner.launch(plan)
    wait()


def _plan(
    runner: Runner, lengths: list[int], params: SamplingParams, drafted: bool = False
) -> StepPlan:
    """Whole prompts that live in the null block, with the decoder's writes off."""
    drafted_per_span = math.ceil(MAX_DRAFTED_PER_STEP / len(lengths)) if drafted else 0
    setups = []
    spans = []
    for row, length in enumerate(lengths):
        table = [NULL_BLOCK] * math.ceil(length / runner.rows.block_size)
        setup = _setup(runner, row, length, params, [table] * len(runner.cache_groups))
        setups.append(replace(setup, encode=runner.rows.has_encoder))
        samples = min(1 + drafted_per_span, length)
        span = Span(row, 0, length, write_from=length, score_until=length - 1, samples=samples)
        spans.append(span)
    return StepPlan(Spans.of(spans), setups)


def _setup(
    runner: Runner, row: int, length: int, params: SamplingParams, tables: list[list[int]]
) -> RowSetup:
    token_ids = [(row + position) % runner.vocab_size for position in range(length)]
    request = Request("", token_ids, params, seed=0)
    if runner.rows.has_encoder:
        request.encoder_token_ids = token_ids
    return RowSetup(
        row, request, seed=0, token_ids=token_ids, stop_token_ids=frozenset(), block_tables=tables
    )
