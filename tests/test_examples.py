import re
import runpy
import shutil

import pytest

from tests.support.examples import ROOT
from tests.support.tiny_models import edit_config


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are using `rollout_func`", "ignore:`gradient_check")
@pytest.mark.parametrize("flags", [[], ["--lora"]], ids=["full weights", "lora"])
def test_trl_trains_on_rollouts_that_follow_its_weights(tiny, tmp_path, monkeypatch, capsys, flags):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_config(model, "tokenizer_config.json", pad_token="</s>")
    monkeypatch.setattr("sys.argv", ["", "--model", str(model), "--steps=4", "--compare", *flags])
    runpy.run_path(str(ROOT / "examples/grpo.py"), run_name="__main__")

    report = capsys.readouterr().out
    assert any(map(float, re.findall(r"'grad_norm': '?([\d.e+-]+)", report)[:3]))
    [gap] = re.findall(r"by at most (\S+)\.", report)
    assert float(gap) < 1e-3
