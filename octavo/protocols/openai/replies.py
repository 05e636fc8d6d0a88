"""A completion or chat call: the requests that it needs, and its reply, whole or in chunks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from octavo.calls.call import Update, Usage
from octavo.calls.chat import Chat, MessageReader
from octavo.calls.prompts import RequestBuilder
from octavo.calls.sizes import MAX_CHOICES, check_call_size, prompt_output_bytes
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError, about_entry
from octavo.engine.request import Delta, Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.versions import StreamVersions
from octavo.protocols.http.formats import Json
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.choices import ChatChoice, Choice, CompletionChoice, PromptState
from octavo.protocols.openai.extra_fields import check_extra_fields
from octavo.protocols.openai.schemas import CompletionBody, StreamOptions, as_list

_ECHOED_TOKEN_BYTES = 8  # as text or as an id


class Reply:
    def __init__(
        self,
        body: CompletionBody | ChatBody,
        builder: RequestBuilder,
        *,
        model: str,
        key: str,
        created: int,
        adapter: Adapter | None = None,
    ) -> None:
        """Tokenizes, and refuses what cannot run. `key` is the default `request_id`."""
        if isinstance(body, ChatBody):
            self.id = f"chatcmpl-{body.request_id or key}"
            object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            self.id = f"cmpl-{body.request_id or key}"
            object_name = "text_completion"
        self.streams = bool(body.stream)
        self._body = body
        self._builder = builder
        self._adapter = adapter
        self._options = body.stream_options or StreamOptions()
        self._envelope = {"id": self.id, "object": object_name, "created": created, "model": model}
        self._prompts: list[PromptState] = []
        self._choices: dict[int, Choice] = {}  # those that a stream has begun
        self._usage = Usage()
        self._versions = StreamVersions()
        self._chat: Chat | None = None
        self._readers: list[MessageReader] = []
        check_extra_fields(body)
        try:
            if isinstance(body, ChatBody):
                self._add_chat(body)
            else:
                self._add_completions(body)
        except InvalidRequestError as error:
            error.param = body.own_name(error.param)
            raise
        self.requests = [prompt.request for prompt in self._prompts]
        self._choices_per_prompt = self.requests[0].params.n
        self.prompt_output = self._prompt_output()

    @property
    def has_unsent_prompt_output(self) -> bool:
        return len(self._choices) < len(self.requests) * self._choices_per_prompt

    def whole(self, update: Update) -> Json:
        """A completion's choices are rendered as they are written out."""
        deltas = sorted(self._receive(update).items())
        choices: Iterable[Json] = (self._new_choice(index).render(delta) for index, delta in deltas)
        if self._chat is not None:  # its usage counts their reasoning
            choices = list(choices)
        content = self._envelope | {"choices": choices, "usage": self._usage_json()}
        content["weight_version"] = self._versions.label(delta for _, delta in deltas)
        return content | self._chat_prompt_fields()

    def chunks(self, update: Update) -> Iterator[Json]:
        deltas = self._receive(update)
        for index, delta in deltas.items():
            version = {"weight_version": self._versions.label([delta])}
            if index not in self._choices:
                prompt_fields = {} if self._choices else self._chat_prompt_fields()
                self._choices[index] = self._new_choice(index)
                if self._chat is not None:  # it opens with the role alone
                    opening = Delta(delta.request_id, delta.index)
                    yield self._chunk(index, opening) | version | prompt_fields
            yield self._chunk(index, delta) | version

    def closing_chunks(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        closing = self._envelope | {"choices": [], "usage": self._usage_json()}
        return [closing | {"weight_version": self._versions.label()}]

    def _chunk(self, index: int, delta: Delta) -> Json:
        chunk: Json = self._envelope | {"choices": [self._choices[index].render(delta)]}
        if self._options.include_usage:
            chunk["usage"] = self._usage_json() if self._options.continuous_usage_stats else None
        return chunk

    def _add_completions(self, body: CompletionBody) -> None:
        if body.echo and self._builder.limits.decoder_start_token_id is not None:
            raise InvalidRequestError("echo", "is not supported for encoder-decoder models")
        if body.echo and body.prompt_embedding_table is not None:
            raise InvalidRequestError("echo", "is not supported with virtual tokens")
        texts = as_list("prompt", body.prompt)
        params = body.sampling_params(self._builder.limits.sampling_defaults)
        if len(texts) * params.n > MAX_CHOICES:
            raise InvalidRequestError("n", f"times the prompts is above the limit of {MAX_CHOICES}")
        for request, text in zip(self._build_all(body, texts, params), texts, strict=True):
            self._add(request, text if isinstance(text, str) else None)

    def _build_all(
        self, body: CompletionBody, texts: list[Any], params: SamplingParams
    ) -> list[Request]:
        builder = self._builder
        count = len(texts)
        prompt = body.own_prompt_fields(builder) | body.as_prompt(texts[0])
        with about_entry(0, count):
            first = builder.build(f"{self.id}-0", prompt, params, self._adapter)
            body.check_max_tokens(first, builder.limits)
        num_tokens = len(first.input_token_ids)
        check_call_size(first, count, num_tokens)
        requests = [first]
        requests += [builder.sibling(first, f"{self.id}-{index}") for index in range(1, count)]
        # Longest first: if one does not fit, the refusal need not wait for the rest.
        for index in sorted(range(1, count), key=lambda index: -len(texts[index])):
            with about_entry(index, count):
                builder.set_prompt(requests[index], body.as_prompt(texts[index]))
                body.check_max_tokens(requests[index], builder.limits)
            num_tokens += len(requests[index].input_token_ids)
            check_call_size(first, count, num_tokens)
        return requests

    def _add_chat(self, body: ChatBody) -> None:
        defaults = self._builder.limits.sampling_defaults
        self._chat, request = body.plan(self._builder, self.id, self._adapter, defaults)
        self._add(request, None)

    def _add(self, request: Request, text: str | None) -> None:
        tokenizer = self._builder.tokenizer if request.params.detokenize else None
        self._prompts.append(PromptState(self._body, request, text, tokenizer))

    def _prompt_output(self) -> Counter[str]:
        """The bytes of output that are about the prompts. Every choice repeats them."""
        sizes = prompt_output_bytes(self.requests, self._builder.limits.vocab_size)
        if self._body.prompt_logprobs is None:
            sizes["echo"] = sizes.pop("prompt_logprobs", 0)
        for prompt in self._prompts:
            id_bytes = _ECHOED_TOKEN_BYTES * len(prompt.request.input_token_ids)
            if isinstance(self._body, CompletionBody) and self._body.echo:
                sizes["echo"] += max(id_bytes, len(prompt.text or ""))
            if self._body.return_token_ids:
                sizes["return_token_ids"] += id_bytes
        return Counter({name: size * self._choices_per_prompt for name, size in sizes.items()})

    def _receive(self, update: Update) -> dict[int, Delta]:
        """Keeps the usage and the prompts' scores. Returns the deltas by the index of a choice."""
        self._usage = update.usage
        deltas = {}
        for prompt_index, delta in update.deltas:
            if delta.prompt_scores is not None:
                self._prompts[prompt_index].scores = delta.prompt_scores
            deltas[prompt_index * self._choices_per_prompt + delta.index] = delta
        return deltas

    def _new_choice(self, index: int) -> Choice:
        prompt = self._prompts[index // self._choices_per_prompt]
        if self._chat is not None:
            assert isinstance(self._body, ChatBody)
            shows_reasoning = self._body.include_reasoning is not False
            self._readers.append(MessageReader(self._chat, f"{self.id} {index}", shows_reasoning))
            return ChatChoice(self._body, prompt, index, self._readers[-1])
        return CompletionChoice(self._body, prompt, index)

    def _chat_prompt_fields(self) -> Json:
        """A chat has one prompt, so vLLM describes it at the top level."""
        return self._prompts[0].reply_fields if isinstance(self._body, ChatBody) else {}

    def _usage_json(self) -> Json:
        usage = self._usage
        content = usage_json(usage)
        details = {}
        if self._chat is not None:
            details["reasoning_tokens"] = sum(each.num_reasoning_tokens for each in self._readers)
        if usage.draft_tokens or any(request.draft_token_ids for request in self.requests):
            details["accepted_prediction_tokens"] = usage.accepted_tokens
            details["rejected_prediction_tokens"] = usage.draft_tokens - usage.accepted_tokens
        return content | {"completion_tokens_details": details} if details else content


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def prompt_usage_json(usage: Usage) -> Json:
    """Of a call that generates nothing."""
    return {name: count for name, count in usage_json(usage).items() if name != "completion_tokens"}
