"""The harness's chat options and its cache. Its `hf` backend is the oracle."""

import shutil

import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

from octavo import ConfigError
from octavo.harness import OctavoLM
from tests.support.tiny_models import BOS, EOS

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
    "{% endif %}{{ m.content }}{% endfor %} {{ enable_thinking }} {{ mood }}"
)


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("harness") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


def instances(kind, *all_arguments):
    return [Instance(kind, {}, arguments, index) for index, arguments in enumerate(all_arguments)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enable_thinking": False},
        {"enable_thinking": True, "think_end_token": "x", "chat_template_args": {"mood": "calm"}},
    ],
)
def test_the_template_gets_its_options_and_no_system_message_that_it_refuses(folder, options):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = HFLM(folder, device="cpu", **options).apply_chat_template(chat)
    assert OctavoLM(folder, **options).apply_chat_template(chat) == expected


def test_thinking_is_cut_before_stops_apply(folder):
    def answer(backend, until, **options):
        requests = instances("generate_until", ("Hello", {"until": until, "max_gen_toks": 40}))
        [text] = backend(folder, device="cpu", **options).generate_until(requests)
        return text

    whole = answer(HFLM, [])
    stop, think_end, *_ = (c for c in whole if whole.count(c) == 1 and c.isascii() and c.isalpha())
    assert answer(OctavoLM, [stop]) == whole.partition(stop)[0]
    think_end_id = OctavoLM(folder).tokenizer.convert_tokens_to_ids(think_end)
    for token in (think_end, think_end_id, str(think_end_id)):
        expected = answer(HFLM, [], think_end_token=token)
        assert answer(OctavoLM, [stop], think_end_token=token) == expected != whole


def test_a_special_token_may_end_the_thinking(folder):
    backend = OctavoLM(folder, think_end_token="<s>")
    thought, answer = (backend.tok_encode(text, False) for text in ("a.b", " c.d"))
    assert backend._answer_text([*thought, BOS, *answer], ["."]) == "c"
    assert backend._answer_text([*thought, BOS, *answer, EOS, *answer], ["</s>"]) == "c.d"


def test_thinking_is_refused_where_hf_refuses_it(folder):
    with pytest.raises(ConfigError, match="needs think_end_token"):
        OctavoLM(folder, enable_thinking=True)
    backend = OctavoLM(folder, enable_thinking=True, think_end_token="x")
    with pytest.raises(ConfigError, match="tasks that generate"):
        backend.loglikelihood(instances("loglikelihood", ("a", "b")))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("generate_until", lambda text: (text, {"until": [], "max_gen_toks": 2})),
        ("loglikelihood", lambda text: (text, " b")),
        ("loglikelihood_rolling", lambda text: (text * 40,)),  # in two windows
    ],
)
def test_an_interrupted_run_keeps_its_finished_requests(folder, tmp_path, kind, arguments):
    backend = OctavoLM(folder, max_length=32, max_num_seqs=1)
    requests = instances(kind, *map(arguments, "abcdef"))
    expected = getattr(backend, kind)(requests)
    cached = CachingLM(backend, str(tmp_path / "cache.db"))
    engine = backend.llm._engine
    step = engine.step

    def step_until_two_are_saved():
        if len(cached.dbdict) == 2:
            engine.step = step
            raise KeyboardInterrupt
        return step()

    engine.step = step_until_two_are_saved
    with pytest.raises(KeyboardInterrupt):
        getattr(cached, kind)(requests)
    saved = list(cached.dbdict.values())
    assert getattr(cached, kind)(requests) == expected
    assert len(cached.dbdict) == len(requests)  # so the first two had the harness's own keys
    assert all(result in expected for result in saved)
