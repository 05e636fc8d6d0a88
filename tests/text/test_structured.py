import itertools
import json
import re
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from octavo import LLM, AsyncLLM, InvalidRequestError, SamplingParams, StructuredOutputsParams
from octavo.engine.request import Request
from tests.support.forking import forked_children
from tests.support.schemas import PERSON, TREE
from tests.support.tiny_models import EOS


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny("llama"), device="cpu")


def params(structure, **settings):
    return SamplingParams(
        **{"seed": 0, "max_tokens": 200, "structured_outputs": structure} | settings
    )


@pytest.mark.slow
@pytest.mark.parametrize("schema", [PERSON, TREE], ids=["person", "tree"])
def test_every_sample_that_stops_is_valid(llm, schema):
    [output] = llm.generate("a", params(StructuredOutputsParams(json=schema), n=200))
    stopped = [sample.text for sample in output.outputs if sample.finish_reason == "stop"]
    assert len(set(stopped)) > 100
    for text in stopped:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[a-c]{2}-[0-9]{3}"}, r"[a-c]{2}-\d{3}"),
        ({"choice": ["yes", 'n"o', "鬱🙂"]}, 'yes|n"o|鬱🙂'),
        ({"grammar": 'root ::= "x" ("y" | "z")'}, "x[yz]"),
    ],
)
@pytest.mark.parametrize("search", [{"n": 20}, {"n": 2, "beam_width": 2}], ids=["samples", "beams"])
def test_regex_choice_and_grammar(llm, structure, pattern, search):
    [output] = llm.generate("a", params(structure, **search))
    assert len({sample.text for sample in output.outputs}) > 1
    for sample in output.outputs:
        assert (bool(re.fullmatch(pattern, sample.text)), sample.token_ids[-1]) == (True, EOS)


def test_it_changes_no_neighbour_and_depends_on_no_setting(llm, tiny):
    each = [params({"json": PERSON}, n=3, logprobs=1), params(None, max_tokens=30)]
    expected = [llm.generate("a", one)[0].outputs for one in each]
    right = expected[0][0].token_ids
    prompts = [{"prompt": "a", "draft_token_ids": [*right[:20], 0, *right[21:]]}, "a"]
    settings = {"overlap_steps": True, "num_kv_blocks": 14, "prompt_lookup_tokens": 3}
    outputs = LLM(tiny("llama"), device="cpu", **settings).generate(prompts, each)
    assert [output.outputs for output in outputs] == expected
    assert outputs[0].outputs[0].num_accepted_tokens >= 20


async def test_in_an_engine_process_and_after_a_failover(llm, tiny):
    wanted = params({"json": PERSON})
    [output] = llm.generate([5], wanted)
    with forked_children(), AsyncLLM(tiny("llama"), device="cpu") as served:
        *_, last = [each async for each in served.generate([5], wanted)]
        assert last.outputs == output.outputs
        token_ids = output.outputs[0].token_ids
        with served._client.submit(
            Request("", [5], wanted, 0, resumed={0: token_ids[:9]})
        ) as stream:
            assert [i async for part in stream for i in part[0].token_ids] == token_ids[9:]


CHAIN = {
    f"a{i}": {"allOf": [{"$ref": f"#/$defs/a{i + 1}"}, {"type": "object"}]} for i in range(2000)
}


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"json": {"not": {}}}, "not"),
        ({"json": {"$ref": "file:///nothing.json"}}, "does not fetch"),
        ({"json": "{"}, "not JSON"),
        ({"json": '{"items":' * 70 + "{}" + "}" * 70}, "nested"),
        ({"json": {"$ref": "#/$defs/a0", "$defs": CHAIN | {"a2000": {}}}}, "too complex"),
        ({"regex": "("}, "invalid regex"),
        ({"regex": "a" * 300_000}, "the limit"),
        ({"choice": []}, "list of strings"),
        ({"regex": "a", "choice": ["a"]}, "must have one of"),
    ],
)
def test_refusals(llm, structure, message):
    with pytest.raises(InvalidRequestError, match=f"structured_outputs .*{message}"):
        llm.generate("a", params(structure))


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


def test_a_union_whose_tags_have_defaults(llm):
    pet = TypeAdapter(Annotated[Cat | Dog, Field(discriminator="kind")])
    [output] = llm.generate("a", params({"json": pet.json_schema()}, n=30, temperature=5))
    assert {type(pet.validate_json(sample.text)) for sample in output.outputs} == {Cat, Dog}


def test_samples_share_their_time_for_masks(llm, monkeypatch):
    monkeypatch.setattr("time.thread_time", itertools.count(step=0.01).__next__)
    each = [params({"regex": "a{20}"}, n=n) for n in (1, 50)]
    one, many = llm.generate(["a", "a"], each)
    assert (one.error, many.error) == (
        None,
        "structured_outputs cannot be followed: it is too complex",
    )


def test_a_dead_end_fails_one_request(llm):
    stuck, fine = llm.generate(["a"] * 2, [params({"choice": [c]}, bad_words=["x"]) for c in "xy"])
    assert (stuck.error.startswith("structured_outputs"), fine.outputs[0].text) == (True, "y")


@pytest.mark.slow
def test_tokens_that_span_the_grammars_symbols(gpt2):
    [output] = gpt2.generate("JSON:", params({"json": PERSON}, n=8, max_tokens=60))
    stopped = [sample.text for sample in output.outputs if sample.finish_reason == "stop"]
    assert stopped
    for text in stopped:
        jsonschema.validate(json.loads(text), PERSON)
