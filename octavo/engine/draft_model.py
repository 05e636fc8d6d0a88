"""A small model that drafts for the engine's. It has a scheduler and a prefix cache of its own.

Each round is a request for a few more tokens, which finds the last round's KV in that cache. So any
family can draft, and a sequence costs the draft model nothing while nobody drafts for it.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import takewhile

from octavo.engine.errors import InvalidRequestError
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.runtime.runner import Runner
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Scheduler
from octavo.engine.scheduling.sequence import Sequence
from octavo.engine.step import StepResult


class DraftModel:
    def __init__(self, runner: Runner, limits: Limits, target_vocab_size: int) -> None:
        self._runner = runner
        self._vocab_size = target_vocab_size
        self._scheduler = Scheduler(
            limits,
            max_num_seqs=runner.rows.count,
            token_budget=runner.token_budget,
            prefix_caching=True,
        )

    def reset_prefix_cache(self) -> None:
        self._scheduler.reset_prefix_cache()

    def propose(self, sequences: list[Sequence], count: int) -> list[list[int]]:
        """Up to `count` draft tokens for each. A long prompt takes several rounds to catch up."""
        scheduler = self._scheduler
        names = [str(number) for number in range(len(sequences))]
        for name, sequence in zip(names, sequences, strict=True):
            try:
                scheduler.add(_continuation(name, sequence, count))
            except InvalidRequestError:  # it is beyond this model's length or vocabulary
                sequence.proposal.is_refused = True

        launched: list[Callable[[], StepResult]] = []
        for _ in range(count + 1):  # no more, or a long prompt would hold up every sequence
            plan = scheduler.plan()
            if plan is None:
                break
            launched.append(self._runner.launch(plan))
        drafts: dict[str, list[int]] = defaultdict(list)
        for wait_for_result in launched:
            for delta in scheduler.retire(wait_for_result()):
                drafts[delta.request_id] += delta.token_ids
        for name in names:
            scheduler.abort(name)
        return [self._in_vocabulary(drafts[name]) for name in names]

    def _in_vocabulary(self, draft: list[int]) -> list[int]:
        """Up to the first token that the target lacks: its embedding may have less padding."""
        return list(takewhile(lambda token_id: token_id < self._vocab_size, draft))


def _continuation(name: str, sequence: Sequence, count: int) -> Request:
    """With the same cutoffs, penalties and noise, the two models often sample the same token."""
    request = sequence.request
    tokens = sequence.tokens
    wanted = request.params
    count = min(count, sequence.stop_rule.max_length - len(tokens.ids) - 1)
    params = SamplingParams(
        temperature=wanted.temperature,
        top_k=wanted.top_k,
        top_p=wanted.top_p,
        min_p=wanted.min_p,
        repetition_penalty=wanted.repetition_penalty,
        frequency_penalty=wanted.frequency_penalty,
        presence_penalty=wanted.presence_penalty,
        logit_bias=wanted.logit_bias,
        max_tokens=tokens.num_generated + count,
        ignore_eos=True,
    )
    return Request(
        name,
        request.prompt_token_ids,
        params,
        seed=request.seed + sequence.index,
        encoder_token_ids=request.encoder_token_ids,
        bad_word_ids=request.bad_word_ids,
        cache_salt=request.cache_salt,
        resumed={0: tokens.ids[tokens.prompt_length :]},
    )
