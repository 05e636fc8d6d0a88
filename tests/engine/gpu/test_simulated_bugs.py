"""Bugs that a CPU would forgive, planted one at a time. The simulated GPU must notice each."""

from dataclasses import replace

import pytest
import torch

from octavo import SamplingParams
from octavo.engine.runtime import runner, startup, transfer, warmup
from octavo.engine.runtime.adapter_slots import AdapterSlots
from octavo.engine.runtime.rows import Rows
from octavo.engine.runtime.runner import Runner
from octavo.engine.runtime.sampler import Sampler
from tests.support import peft_oracle
from tests.support.simulated_engine import SimulatedLLM, needs_interpreter
from tests.support.tiny_models import random_prompts

pytestmark = [pytest.mark.slow, needs_interpreter]

SMALLEST = {"max_num_seqs": 2, "max_num_batched_tokens": 2}
WITH_LORA = {"enable_lora": True, "max_loras": 1, "max_lora_rank": 4, "max_num_batched_tokens": 1}
BUGS = []


def bug(symptom, **options):
    """Failing for another reason than the symptom does not count."""

    def register(plant):
        BUGS.append(pytest.param(plant, symptom, options, id=plant.__name__))

    return register


def work(llm):
    common = {"max_tokens": 2, "logprobs": 1, "ignore_eos": True}
    params = [SamplingParams(temperature=0, **common), SamplingParams(seed=0, top_k=5, **common)]
    lora = peft_oracle.lora_requests(llm.config.model)[0] if llm.config.enable_lora else None
    return llm.generate(random_prompts(1, 2), params, lora_request=lora, use_tqdm=False)


def test_nothing_is_noticed_without_a_bug(tiny):
    assert SimulatedLLM(tiny("llama"), **SMALLEST).check(work).launches["graph"]


def downloads_with(patch, finish):
    """`finish(start_copies)` orders the copies and the waits, and returns the wait."""

    def download(outputs, device, group):
        copies = []

        def start_copies():
            copies.extend([x.to("cpu", non_blocking=True) for x in output] for output in outputs)

        wait = finish(start_copies, lambda: transfer.fence(device, group))
        return lambda: wait() or [[copy.numpy().copy() for copy in output] for output in copies]

    patch(runner, "download", download)


def clamps_lengths_with(patch, longest):
    """Harmless without graphs: no length is above the longest."""
    from octavo.kernels.triton.backend import TritonKernels

    attention = TritonKernels.attention

    def attend(self, queries, cache, layout, spec):
        lengths = layout.kv_lengths.clamp(max=longest(layout.kv_lengths))
        return attention(self, queries, cache, replace(layout, kv_lengths=lengths), spec)

    patch(TritonKernels, "attention", attend)


def after(patch, owner, name, action):
    original = getattr(owner, name)

    def extended(*arguments):
        result = original(*arguments)
        action(*arguments)
        return result

    patch(owner, name, extended)


@bug("mixes cuda:0 and cpu|with a tensor on cpu")
def settings_stay_on_the_host(patch):
    patch(Sampler, "_upload", lambda self, array: torch.from_numpy(array.copy()))


@bug("runs on cuda:0 with a tensor on cuda:1", device="cuda:1")
def the_second_gpu_is_never_made_current(patch):
    for module in (runner, startup):
        patch(module, "running_on", lambda device: torch.inference_mode())


@bug("cannot become a NumPy array")
def results_are_never_copied(patch):
    patch(runner, "download", lambda outputs, *_: [x.numpy() for x in next(iter(outputs))])


@bug("pinned memory is read before its copy")
def results_are_read_without_waiting(patch):
    downloads_with(patch, lambda start_copies, fence: start_copies() or (lambda: None))


@bug("pinned memory is read before its copy")
def the_event_comes_before_the_copies(patch):
    downloads_with(patch, lambda start_copies, fence: [fence(), start_copies()][0])


@bug("waits twice in a step")
def each_result_has_its_own_event(patch):
    def finish(start_copies, fence):
        start_copies()
        waits = [fence(), fence()]
        return lambda: any(wait() for wait in waits)

    downloads_with(patch, finish)


@bug("pinned memory is overwritten before its copy")
def a_staging_buffer_is_reused_too_soon(patch):
    buffers = {}

    def move(array, device):
        tensor = torch.from_numpy(array)
        buffer = buffers.setdefault((array.shape, array.dtype), tensor.pin_memory())
        return buffer.copy_(tensor).to(device, non_blocking=True)

    patch(transfer, "_move", move)


@bug("waits while serving: a blocking copy")
def uploads_come_from_pageable_memory(patch):
    patch(transfer, "_move", lambda array, device: torch.tensor(array, device=device))


@bug("waits while serving: aten.index")
def rows_are_picked_with_a_mask(patch):
    patch(Sampler, "_rows_of", lambda self, x, wanted, copy=False: x[self._upload(wanted)])


@bug("waits during a graph capture")
def a_layer_reads_a_length_from_the_device(patch):
    clamps_lengths_with(patch, lambda lengths: lengths.max().item())


@bug("differ from the CPU's")
def a_python_number_is_frozen_into_the_graphs(patch):
    seen = []
    after(patch, Rows, "_used_tables", lambda self, rows, lengths: seen.append(int(lengths.max())))
    clamps_lengths_with(patch, lambda lengths: seen[-1])


@bug("memory that was freed after its capture")
def the_cache_moves_after_the_capture(patch):
    def move(self):
        captured = self.layer_caches
        self.allocate_cache(40)
        captured[:] = self.layer_caches

    after(patch, Runner, "capture_graphs", move)


@bug("memory that was freed after its capture", **WITH_LORA)
def loading_an_adapter_moves_its_banks(patch):
    after(patch, AdapterSlots, "load", lambda self, *_: self.reserve(1))


@bug("waits while serving: a graph capture", **WITH_LORA)
def loading_an_adapter_captures_again(patch):
    def capture_again(self, plan):
        if plan.adapters and self.graphs:
            self.capture_graphs()

    after(patch, Runner, "_prepare", capture_again)


@bug("differ from the CPU's|not finite", **WITH_LORA)
def a_bank_is_read_where_it_was_never_written(patch):
    def unpad(self, site, slot, *_):
        site.bank.b[slot, 4:] = torch.empty_like(site.bank.b[slot, 4:])

    after(patch, AdapterSlots, "_write", unpad)


@bug("do not fit on cuda:0", num_kv_blocks=None, capacity=2**20)
def the_cache_takes_more_than_is_free(patch):
    patch(startup, "count_kv_blocks", lambda *_: 2**10)


@bug("compile while serving")
def kernels_are_not_warmed_up(patch):
    patch(warmup, "compile_kernels", lambda runner: None)


@pytest.mark.parametrize(("plant", "symptom", "options"), BUGS)
def test_a_planted_bug_is_noticed(tiny, monkeypatch, plant, symptom, options):
    plant(monkeypatch.setattr)
    with pytest.raises((AssertionError, RuntimeError, ValueError), match=symptom):
        SimulatedLLM(tiny("llama"), **SMALLEST | options).check(work)
