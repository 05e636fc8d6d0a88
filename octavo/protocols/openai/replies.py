"""A completion or chat call: the requests that it needs, and its reply, whole or in chunks."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from octavo.calls.generation import Update
from octavo.calls.prompts import RequestBuilder
from octavo.calls.sizes import MAX_CHOICES, check_call_size, prompt_output_bytes
from octavo.engine.adapters import Adapter
from octavo.engine.errors import ContextLengthError, InvalidRequestError, about_entry
from octavo.engine.request import Delta, Request
from octavo.engine.sampling_params import SamplingParams
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.choices import ChatChoice, Choice, CompletionChoice, Json, PromptState
from octavo.protocols.openai.schemas import CompletionBody, StreamOptions, as_list
from octavo.protocols.openai.tools import Toolbox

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
        chat = isinstance(body, ChatBody)
        self.id = f"{'chatcmpl' if chat else 'cmpl'}-{body.request_id or key}"
        self.streams = bool(body.stream)
        self._body = body
        self._builder = builder
        self._adapter = adapter
        self._options = body.stream_options or StreamOptions()
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = {
            "id": self.id,
            "object": chat_object if chat else "text_completion",
            "created": created,
            "model": model,
        }
        self._prompts: list[PromptState] = []
        self._choices: dict[int, Choice] = {}
        self._num_generated = self._num_drafted = self._num_accepted = 0
        body.check_extra_fields()
        self._toolbox: Toolbox | None = None
        try:
            if isinstance(body, ChatBody):
                self._add_chat(body)
            else:
                self._add_completions(body)
        except InvalidRequestError as error:
            error.param = body.own_name(error.param)
            raise
        self.requests = [prompt.request for prompt in self._prompts]
        self.prompt_output = self._prompt_output()

    @property
    def owes_prompts(self) -> bool:
        return len(self._choices) < len(self.requests) * self.requests[0].params.n

    def whole(self, update: Update) -> Json:
        """The choices are rendered as they are written out."""
        deltas = sorted(self._count(update).items())
        choices = (self._new_choice(index).render(delta) for index, delta in deltas)
        return self._envelope | {"choices": choices, "usage": self._usage()} | self._chat_facts()

    def chunks(self, update: Update) -> Iterator[Json]:
        deltas, options = self._count(update), self._options
        usage = {"usage": self._usage() if options.continuous_usage_stats else None}
        envelope = self._envelope | usage if options.include_usage else self._envelope
        for index, delta in deltas.items():
            if index not in self._choices:
                facts = {} if self._choices else self._chat_facts()
                self._choices[index] = self._new_choice(index)
                if isinstance(self._body, ChatBody):  # it opens with the role alone
                    opening = self._choices[index].render(Delta(delta.request_id, delta.index))
                    yield envelope | {"choices": [opening]} | facts
            yield envelope | {"choices": [self._choices[index].render(delta)]}

    def closing_chunks(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [self._envelope | {"choices": [], "usage": self._usage()}]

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
        builder, count = self._builder, len(texts)
        prompt = body.own_prompt_fields(builder) | body.as_prompt(texts[0])
        with about_entry(0, count):
            first = builder.build(f"{self.id}-0", prompt, params, self._adapter)
            self._check_max_tokens(first)
        num_tokens = len(first.input_token_ids)
        check_call_size(first, count, num_tokens)
        requests = [first, *(builder.sibling(first, f"{self.id}-{i}") for i in range(1, count))]
        # Longest first: if one does not fit, the refusal need not wait for the rest.
        for index in sorted(range(1, count), key=lambda index: -len(texts[index])):
            with about_entry(index, count):
                builder.set_prompt(requests[index], body.as_prompt(texts[index]))
                self._check_max_tokens(requests[index])
            num_tokens += len(requests[index].input_token_ids)
            check_call_size(first, count, num_tokens)
        return requests

    def _add_chat(self, body: ChatBody) -> None:
        builder, self._toolbox = self._builder, body.toolbox()
        params = body.sampling_params({"max_tokens": None, **builder.limits.sampling_defaults})
        if self._toolbox is not None:
            params = self._toolbox.applied_to(params, builder.require_tokenizer("tools"))
        must_fit = params.truncate_prompt_tokens is None
        prompt = body.own_prompt_fields(builder) | body.chat_prompt(
            body.messages, builder, must_fit
        )
        request = builder.build(self.id, prompt, params, self._adapter)
        self._check_max_tokens(request)
        check_call_size(request, 1)
        self._add(request, None)

    def _check_max_tokens(self, request: Request) -> None:
        """The engine would stop at the end of the context, but OpenAI's clients expect an error."""
        limits, wanted = self._builder.limits, request.params.max_tokens or 0
        is_default = not any(
            vars(self._body).get(n) for n in ("max_tokens", "max_completion_tokens")
        )
        if wanted > (room := limits.max_new_tokens(request)) and not is_default:
            problem = f"is {wanted}, but the prompt leaves room for {room}"
            raise ContextLengthError.of("max_tokens", problem, limits.max_model_len)

    def _add(self, request: Request, text: str | None) -> None:
        tokenizer = self._builder.tokenizer if request.params.detokenize else None
        self._prompts.append(PromptState(self._body, request, text, tokenizer))

    def _prompt_output(self) -> Counter[str]:
        """Every choice repeats it."""
        sizes = prompt_output_bytes(self.requests, self._builder.limits.vocab_size)
        if self._body.prompt_logprobs is None:
            sizes["echo"] = sizes.pop("prompt_logprobs", 0)
        for prompt in self._prompts:
            id_bytes = _ECHOED_TOKEN_BYTES * len(prompt.request.input_token_ids)
            if isinstance(self._body, CompletionBody) and self._body.echo:
                sizes["echo"] += max(id_bytes, len(prompt.text or ""))
            if self._body.return_token_ids:
                sizes["return_token_ids"] += id_bytes
        return Counter({name: size * self.requests[0].params.n for name, size in sizes.items()})

    def _count(self, update: Update) -> dict[int, Delta]:
        """Notes the usage and what is said about the prompts. Returns the deltas by choice."""
        deltas = {}
        for prompt_index, delta in update:
            prompt = self._prompts[prompt_index]
            if delta.index == 0:
                prompt.scores = prompt.scores or delta.prompt_scores
                prompt.num_cached_tokens = delta.num_cached_tokens
            deltas[prompt_index * prompt.request.params.n + delta.index] = delta
            self._num_generated += len(delta.token_ids)
            self._num_drafted += delta.num_drafted
            self._num_accepted += delta.num_accepted
        return deltas

    def _new_choice(self, index: int) -> Choice:
        prompt = self._prompts[index // self.requests[0].params.n]
        if isinstance(self._body, ChatBody):
            return ChatChoice(self._body, prompt, index, self._toolbox)
        return CompletionChoice(self._body, prompt, index)

    def _chat_facts(self) -> Json:
        """A chat has one prompt, so vLLM describes it at the top level."""
        return self._prompts[0].facts if isinstance(self._body, ChatBody) else {}

    def _usage(self) -> Json:
        num_prompt = sum(len(prompt.request.input_token_ids) for prompt in self._prompts)
        drafts = {
            "accepted_prediction_tokens": self._num_accepted,
            "rejected_prediction_tokens": self._num_drafted - self._num_accepted,
        }
        has_draft = self._num_drafted or any(request.draft_token_ids for request in self.requests)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": self._num_generated,
            "total_tokens": num_prompt + self._num_generated,
            "prompt_tokens_details": {
                "cached_tokens": sum(p.num_cached_tokens for p in self._prompts)
            },
        } | ({"completion_tokens_details": drafts} if has_draft else {})
