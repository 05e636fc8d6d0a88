"""What a running engine can accept. Plain data, so that a gateway can refuse requests for it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from octavo.engine.adapters import Adapter, split_layer
from octavo.engine.cache_groups import CacheGroup
from octavo.engine.errors import ContextLengthError, InvalidRequestError
from octavo.engine.pooling import PoolerSpec
from octavo.engine.request import Request


@dataclass(frozen=True, slots=True)
class Limits:
    vocab_size: int
    max_model_len: int
    max_logprobs: int
    block_size: int
    num_kv_blocks: int  # each as large as one block of every layer
    eos_token_ids: list[int]
    decoder_start_token_id: int | None = None  # set only for encoder-decoder models
    max_logits_bytes: int = 0
    hidden_size: int = 0
    # Like `Adapter.shapes`, for all that can be adapted. Empty if LoRA is off.
    projections: dict[str, list[int]] = field(default_factory=dict)
    # The inputs and outputs of those that differ from their last layer's; none if it is absent.
    irregular_projections: dict[str, list[int]] = field(default_factory=dict)
    max_lora_rank: int = 0
    max_lora_bytes: int = 0
    sampling_defaults: dict[str, Any] = field(default_factory=dict)  # the checkpoint's
    cache_groups: list[CacheGroup] = field(default_factory=lambda: [CacheGroup("full", [0])])
    # The checkpoint's, for every request.
    stop_strings: list[str] = field(default_factory=list)
    suppressed_ids: list[int] = field(default_factory=list)
    dtype: str = "float32"
    num_parameters: int = 0  # with tied weights counted under each of their names
    num_states: int = 0  # if the model has recurrent layers; each is a state of all of them
    pooler: PoolerSpec | None = None
    generates: bool = True
    # In the host tier. Its blocks are the pool's, each of one cache group.
    num_host_blocks: int = 0
    num_host_states: int = 0

    @property
    def is_encoder(self) -> bool:
        return self.pooler is not None and self.pooler.is_encoder

    def check(self, request: Request) -> None:
        """Refuse a request that is malformed, or that could not finish even if it ran alone."""
        if request.readout is None:
            self.check_generates()
        self._check_prompts(request)
        if request.adapter is not None:
            self.check_adapter("lora_request", request.adapter)
        self._check_options(request)
        self._check_room(request)
        param, count = self.count_logits(request)
        num_bytes = 4 * count  # float32
        if num_bytes > self.max_logits_bytes:
            raise InvalidRequestError(
                param,
                f"could return {count // self.vocab_size} positions, or {num_bytes:,} bytes, above"
                f" the limit of {self.max_logits_bytes:,} (max_logits_bytes)",
            )

    def check_generates(self) -> None:
        if self.pooler is not None and not self.generates:
            tasks = " and ".join(self.pooler.tasks)
            raise InvalidRequestError("model", f"only pools, and has no logits; it does {tasks}")

    def count_logits(self, request: Request) -> tuple[str, int]:
        """The option that asks for most of its logits, and the most that it can return in all."""
        params = request.params
        prompt_rows = len(request.prompt_token_ids) if params.return_prompt_logits else 0
        output_rows = 0
        if params.return_logits:
            output_rows = (params.beam_width or params.n) * self.max_new_tokens(request)
        param = "return_logits" if output_rows > prompt_rows else "return_prompt_logits"
        return param, (prompt_rows + output_rows) * self.vocab_size

    def check_adapter(self, param: str, adapter: Adapter) -> None:
        if not self.projections:
            raise InvalidRequestError(param, "needs enable_lora")
        for option, size, limit in [
            ("max_lora_rank", adapter.rank, self.max_lora_rank),
            ("max_lora_bytes", adapter.num_bytes, self.max_lora_bytes),
        ]:
            if size > limit:
                raise InvalidRequestError(param, f"needs {option} of {size:,}, but it is {limit:,}")
        for name, widths in adapter.widths().items():
            family, layer = split_layer(name)
            num_layers, *usual = self.projections.get(family, [0])
            own = self.irregular_projections.get(name, usual)
            if layer >= num_layers:
                raise InvalidRequestError(
                    param, f"adapts {name}, which is no projection in this model's blocks"
                )
            if not own:
                raise InvalidRequestError(param, f"adapts {name}, which that layer does not have")
            if widths != own:
                raise InvalidRequestError(
                    param,
                    f"is for another model: {name} has inputs and outputs {widths}, not {own}",
                )

    def check_ids(self, param: str, token_ids: Collection[int], num_virtual: int = 0) -> None:
        size = self.vocab_size + num_virtual
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < size:
                raise InvalidRequestError(
                    param,
                    f"has token id {token_id}, outside the vocabulary (0 to {size - 1})",
                )

    def max_new_tokens(self, request: Request) -> int:
        """`max_tokens`, cut to the context. Without it, as many as the context and cache hold."""
        wanted = request.params.max_tokens
        if wanted is None:
            wanted = max(self._spare_slots(request), 0) + 1
        return min(wanted, self.max_model_len - self._prompt_positions(request))

    def blocks_for(self, num_tokens: int) -> int:
        return math.ceil(num_tokens / self.block_size)

    def _check_prompts(self, request: Request) -> None:
        num_virtual = self._check_table(request)
        reserve = _reserve(request)
        if self.decoder_start_token_id is None:
            self._check_prompt("prompt", request.prompt_token_ids, reserve, num_virtual)
        else:
            self._check_prompt("prompt", request.encoder_token_ids, 0, num_virtual)
            self._check_prompt("decoder_prompt_token_ids", request.prompt_token_ids, reserve)

    def _check_options(self, request: Request) -> None:
        params = request.params
        if request.draft_token_ids and params.beam_width:
            raise InvalidRequestError("draft_token_ids", "is not supported in a beam search")
        self.check_ids("draft_token_ids", request.draft_token_ids)
        for word in request.stop_word_ids:
            self.check_ids("stop_words_list", word)
        self.check_ids("stop_token_ids", params.stop_token_ids or ())
        self.check_ids("logit_bias", params.logit_bias or ())
        for word in request.bad_word_ids:
            self.check_ids("bad_words", word)
        most = min(self.max_logprobs, self.vocab_size)
        for param in ("logprobs", "prompt_logprobs"):
            count = getattr(params, param) or 0
            if count > most:
                raise InvalidRequestError(
                    param, f"is {count}, above the limit of {most} (max_logprobs)"
                )

    def _check_room(self, request: Request) -> None:
        new_tokens = self.max_new_tokens(request)
        new_slots = max(new_tokens - 1, 0)  # the last new token is never run
        spare_slots = self._spare_slots(request)
        if new_slots > spare_slots:
            blocks = self.blocks_for(len(request.encoder_token_ids))
            blocks += self.blocks_for(self._prompt_positions(request) + new_slots)
            raise InvalidRequestError(
                "prompt" if spare_slots < 0 else "max_tokens",
                f"is too large: {len(request.input_token_ids)} prompt tokens and {new_tokens} new"
                f" ones need {blocks} KV blocks, but the cache has {self.num_kv_blocks} of"
                f" {self.block_size} tokens (num_kv_blocks)",
            )
        resumed = request.resumed or {}
        if any(output and len(output) >= new_tokens for output in resumed.values()):
            raise InvalidRequestError("max_tokens", "was reached on a replica with a larger cache")
        min_tokens = request.params.min_tokens
        if min_tokens > new_tokens:
            raise InvalidRequestError(
                "min_tokens", f"is {min_tokens}, but there is room for only {new_tokens}"
            )

    def _spare_slots(self, request: Request) -> int:
        """Left for its output if it ran alone, and no sliding window freed anything."""
        blocks = self.num_kv_blocks - self.blocks_for(len(request.encoder_token_ids))
        return blocks * self.block_size - self._prompt_positions(request)

    def _prompt_positions(self, request: Request) -> int:
        return min(len(request.prompt_token_ids), self.max_model_len)

    def _check_table(self, request: Request) -> int:
        """Returns the number of virtual token ids."""
        table = request.prompt_table
        if table is None:
            return 0
        if not 0 < len(table) <= self.max_model_len or table.shape[1:] != (self.hidden_size,):
            raise InvalidRequestError(
                "prompt_embedding_table",
                f"has shape {table.shape}, but needs 1 to {self.max_model_len} rows"
                f" of {self.hidden_size}",
            )
        return len(table)

    def _check_prompt(
        self, param: str, token_ids: list[int], reserve: int, num_virtual: int = 0
    ) -> None:
        if not token_ids:
            raise InvalidRequestError(param, "is empty")
        if len(token_ids) + reserve > self.max_model_len:
            problem = f"has {len(token_ids)} tokens"
            if reserve > 0:
                problem += ", which leaves no room for output"
            raise ContextLengthError.of(param, problem, self.max_model_len)
        self.check_ids(param, token_ids, num_virtual)


def _reserve(request: Request) -> int:
    """The positions that a request needs at least, beyond one per prompt token."""
    if request.params.max_tokens != 0:
        return 1
    only_scored = request.params.prompt_logprobs is not None
    # A scored prompt's last token is only predicted, so it may lie just past the context.
    return -1 if only_scored and not request.params.return_prompt_logits else 0
