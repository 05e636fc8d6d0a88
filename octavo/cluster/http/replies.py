"""A completion or chat call: the requests that it needs, and its reply, whole or in chunks."""

from functools import partial

from octavo.cluster.generation import Update
from octavo.cluster.http.chat_schemas import ChatBody
from octavo.cluster.http.choices import ChatChoice, Choice, CompletionChoice, Json, PromptState
from octavo.cluster.http.schemas import MAX_CHOICES, CompletionBody, StreamOptions, as_list
from octavo.cluster.http.tools import Toolbox
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError, for_each
from octavo.engine.request import Delta
from octavo.engine.sampling_params import SamplingParams
from octavo.replicas.prompts import RequestBuilder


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
        """Tokenizes, and refuses what cannot run. `key` makes the reply's id."""
        chat = isinstance(body, ChatBody)
        self.id = f"{'chatcmpl' if chat else 'cmpl'}-{key}"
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

    def whole(self, update: Update) -> Json:
        choices = sorted(self._render(update), key=lambda choice: choice["index"])
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def chunks(self, update: Update) -> list[Json]:
        choices, options = self._render(update), self._options
        usage = {"usage": self._usage() if options.continuous_usage_stats else None}
        envelope = self._envelope | usage if options.include_usage else self._envelope
        return [envelope | {"choices": [choice]} for choice in choices]

    def closing_chunks(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [self._envelope | {"choices": [], "usage": self._usage()}]

    def num_scored(self, update: Update) -> int:
        return sum(len(delta.scores or ()) for _, delta in update) + sum(
            len(self._prompts[index].scores or delta.prompt_scores or ())
            for index, delta in update
            if self._choice_index(index, delta) not in self._choices
        )

    def _add_completions(self, body: CompletionBody) -> None:
        if body.echo and self._builder.limits.decoder_start_token_id is not None:
            raise InvalidRequestError("echo", "is not supported for encoder-decoder models")
        if body.echo and body.prompt_embedding_table is not None:
            raise InvalidRequestError("echo", "is not supported with virtual tokens")
        texts = as_list("prompt", body.prompt)
        params = body.sampling_params(self._builder.limits.sampling_defaults)
        if len(texts) * params.n > MAX_CHOICES:
            raise InvalidRequestError("n", f"times the prompts is above the limit of {MAX_CHOICES}")
        for_each(
            partial(self._add, params), range(len(texts)), body.as_prompts(texts, self._builder)
        )

    def _add_chat(self, body: ChatBody) -> None:
        builder, self._toolbox = self._builder, body.toolbox()
        params = body.sampling_params({"max_tokens": None, **builder.limits.sampling_defaults})
        if self._toolbox is not None:
            params = self._toolbox.applied_to(params, builder.require_tokenizer("tools"))
        self._add(
            params, None, body.own_prompt_fields(builder) | body.chat_prompt(body.messages, builder)
        )

    def _add(self, params: SamplingParams, index: int | None, prompt: Json) -> None:
        request_id = self.id if index is None else f"{self.id}-{index}"
        request = self._builder.build(request_id, prompt, params, self._adapter)
        # The engine would stop at the end of the context, but OpenAI's clients expect a refusal.
        limits, wanted = self._builder.limits, params.max_tokens or 0
        is_default = not any(
            vars(self._body).get(n) for n in ("max_tokens", "max_completion_tokens")
        )
        if wanted > (room := limits.max_new_tokens(request)) and not is_default:
            raise InvalidRequestError(
                "max_tokens",
                f"is {wanted}, but the prompt leaves room for {room} in this model's maximum"
                f" context length of {limits.max_model_len} tokens",
            )
        tokenizer = self._builder.tokenizer if request.params.detokenize else None
        self._prompts.append(PromptState(self._body, request, prompt.get("prompt"), tokenizer))

    def _render(self, update: Update) -> list[Json]:
        choices = []
        for prompt_index, delta in update:
            prompt = self._prompts[prompt_index]
            if delta.index == 0:
                prompt.scores = prompt.scores or delta.prompt_scores
                prompt.num_cached_tokens = delta.num_cached_tokens
            index = self._choice_index(prompt_index, delta)
            if index not in self._choices:
                self._choices[index] = self._new_choice(prompt, index)
            choices.append(self._choices[index].render(delta))
            self._num_generated += len(delta.token_ids)
            self._num_drafted += delta.num_drafted
            self._num_accepted += delta.num_accepted
        return choices

    def _choice_index(self, prompt_index: int, delta: Delta) -> int:
        return prompt_index * self._prompts[prompt_index].request.params.n + delta.index

    def _new_choice(self, prompt: PromptState, index: int) -> Choice:
        if isinstance(self._body, ChatBody):
            return ChatChoice(self._body, prompt, index, self._toolbox)
        return CompletionChoice(self._body, prompt, index)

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
