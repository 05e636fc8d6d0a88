"""A chat as every protocol has it: one request, and its output as reasoning, content and calls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from octavo.calls.prompts import RequestBuilder
from octavo.calls.tools import Structure, Toolbox, harmony_grammar, json_grammar
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Delta, Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.structured import ReasoningBlock
from octavo.text.chat import ChatOptions, Message, last_turn
from octavo.text.parsers import harmony
from octavo.text.parsers.events import Content, Event, Parser, Reasoning, ToolCall
from octavo.text.parsers.hermes import HERMES, json_after
from octavo.text.parsers.tagged import TaggedParser
from octavo.text.reasoning import Thinking, block_after

_NO_REASONING = ReasoningBlock("", "", "answer")


class Chat:
    def __init__(
        self,
        builder: RequestBuilder,
        messages: Sequence[Message],
        options: ChatOptions,
        params: SamplingParams,
        toolbox: Toolbox | None,
    ) -> None:
        """Renders and tokenizes the prompt."""
        builder.limits.check_generates()
        if toolbox is not None and not params.detokenize:
            raise InvalidRequestError("tools", "needs detokenize")
        self.toolbox = toolbox
        self.tokenizer = builder.require_tokenizer("messages")
        self._builder = builder
        self._params = params
        self._markup = self.tokenizer.markup(options.template)
        self._is_forced = toolbox is not None and toolbox.is_forced
        self._has_grammar = self._is_forced or params.structured_outputs is not None

        must_fit = params.truncate_prompt_tokens is None
        self._prompt = builder.chat_prompt(messages, options, must_fit)
        self._turn = self._last_turn(messages, options)
        self.block = self._block(options.continue_final_message)

    def request(
        self, request_id: str, fields: Mapping[str, Any], adapter: Adapter | None
    ) -> Request:
        """`fields` are what the prompt carries besides its tokens."""
        params = replace(self._params, structured_outputs=self._structure())
        if self._markup.is_harmony and not params.ignore_eos:
            params.stop_token_ids = [*(params.stop_token_ids or ()), *self._harmony_stops()]
        request = self._builder.build(request_id, {**fields, **self._prompt}, params, adapter)

        is_guided = self._has_grammar or params.thinking_token_budget is not None
        request.reasoning = self.block if is_guided and self.block.phase != "answer" else None
        has_tools = self.toolbox is not None
        request.marker_ids = list(self.tokenizer.special_tokens_in(self._markup.markers(has_tools)))
        return request

    def parser(self) -> Parser:
        schemas = {} if self.toolbox is None else self.toolbox.schemas
        calls = self._markup.calls
        if calls is None:
            return harmony.HarmonyParser(self._turn, schemas)
        # A grammar makes any model write its calls as JSON: bare if forced, and else after a tag.
        if self._is_forced:
            calls = HERMES
        elif self._has_grammar:
            calls = replace(calls, read=json_after(calls.openers), allows_bare=False)
        return TaggedParser(
            self.block, calls if schemas else None, schemas, is_constrained=self._has_grammar
        )

    def call_id(self, origin: str) -> str:
        """Not random, so that a batch job writes the same file on every run."""
        calls = self._markup.calls or HERMES
        digest = blake2b(origin.encode(), digest_size=12).hexdigest()
        return calls.id_prefix + digest[: calls.id_length]

    def _last_turn(self, messages: Sequence[Message], options: ChatOptions) -> str:
        text: str = self._prompt["prompt"]
        tags = self._markup.tags or ()
        if not self._markup.is_harmony and not any(tag in text for tag in tags):
            return ""  # which saves rendering it again
        turn = last_turn(self.tokenizer.pretrained, messages, options, text)
        # Some templates write a generation prompt even if they are told not to.
        return turn or "".join(tag for tag in tags if text.rstrip().endswith(tag))

    def _block(self, continues: bool) -> ReasoningBlock:
        markup = self._markup
        if markup.tags is None:
            return _NO_REASONING
        block = block_after(markup.tags, self._turn)
        may_reason = markup.is_known_to_reason or self._params.thinking_token_budget is not None
        # A grammar makes room for a tag only if the model would write one.
        if block.phase == "undecided" and (continues or (self._has_grammar and not may_reason)):
            return _NO_REASONING
        return block

    def _structure(self) -> Structure | None:
        answer = self._params.structured_outputs
        if not self._has_grammar:
            return None
        if self._markup.is_harmony and self.block.phase != "answer":
            self._builder.check_structure(self._params)  # before it becomes part of another
            return harmony_grammar(self.toolbox, answer, self.tokenizer)
        if self.toolbox is None:
            return answer
        return json_grammar(self.toolbox, answer, self._markup.calls or HERMES, self.tokenizer)

    def _harmony_stops(self) -> set[int]:
        stops = self.tokenizer.special_tokens_in("".join(harmony.STOPS))
        return stops.keys() - self._builder.limits.eos_token_ids


class MessageReader:
    """Turns the deltas of one sample into events, none of which is empty."""

    def __init__(self, chat: Chat, name: str, shows_reasoning: bool = True) -> None:
        """The ids of calls are made from `name`."""
        self.num_calls = 0
        self._chat = chat
        self._name = name
        self._shows_reasoning = shows_reasoning
        self._parser = chat.parser()
        self._thinking = Thinking.at_start(chat.block)

    @property
    def num_reasoning_tokens(self) -> int:
        return self._thinking.num_tokens

    @property
    def has_reasoned(self) -> bool:
        return self._thinking.num_tokens > 0 or self._thinking.phase == "reasoning"

    def push(self, delta: Delta) -> list[Event]:
        for token_id in delta.token_ids:
            if self._thinking.phase == "answer":
                break
            self._thinking.advance(self._chat.tokenizer.token_bytes(token_id, first=False))

        events = self._parser.push(delta.text)
        if delta.finish_reason is not None:
            ended_itself = delta.finish_reason == "stop" and delta.stop_reason is None
            events += self._parser.finish(is_cut_off=not ended_itself)
        return [shown for shown in map(self._as_shown, events) if shown is not None]

    def _as_shown(self, event: Event) -> Event | None:
        match event:
            case Content(text):
                return event if text else None
            case Reasoning(text):
                return event if text and self._shows_reasoning else None
            case ToolCall():
                return self._numbered(event)

    def _numbered(self, call: ToolCall) -> ToolCall | None:
        toolbox = self._chat.toolbox
        if self.num_calls and not (toolbox and toolbox.is_parallel):
            return None
        call_id = self._chat.call_id(f"{self._name} {self.num_calls}")
        self.num_calls += 1
        return replace(call, id=call_id)
