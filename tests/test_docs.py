"""Examples that need a server or Ray run where the tests have one: test_serve, test_on_ray."""

import re

import pytest

from tests.support import peft_oracle
from tests.support.examples import PAGES, examples, run
from tests.support.local_server import local_server
from tests.support.names import SMOL


@pytest.mark.slow
@pytest.mark.parametrize(("page", "code"), examples(), ids=[page for page, _ in examples()])
def test_an_example_runs_and_prints(page, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if "sql-adapter" in code:
        peft_oracle.with_lora(SMOL, std=0.01).save_pretrained("sql-adapter")
    run(code)
    assert capsys.readouterr().out.strip()


@pytest.mark.slow
@pytest.mark.parametrize(("page", "code"), examples("rl"), ids=[page for page, _ in examples("rl")])
def test_an_example_of_a_trainer_updates_the_server(page, code, capsys):
    with local_server(SMOL, {"enable_rl": True}, num_kv_blocks=16) as client:
        run(code.replace(":8000", f":{client.base_url.port}"))
    assert capsys.readouterr().out.startswith("step-1 [{'token_id'")


def test_no_example_is_left_out():
    tags = {tag for page in PAGES for tag in re.findall(r"^```python(.*)", page.read_text(), re.M)}
    assert tags == {"", " server", " ray", " rl"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
