"""Only "no such file" means that a file is absent."""

import shutil

import pytest
from huggingface_hub import constants

from octavo import LLM, ConfigError
from tests.support import oracle, peft_oracle
from tests.support.hub import UNREACHABLE, fake_hub
from tests.support.tiny_models import CHAT_TEMPLATE, edit_config, random_prompts

MODEL = "someone/model"


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_config(folder, "generation_config.json", top_k=7)
    with fake_hub(tmp_path / "cache") as hub:
        hub.repositories[MODEL] = folder
        hub.is_mirror = request.param == "mirror"
        yield hub


def start(model=MODEL):
    return LLM(model, device="cpu", num_kv_blocks=8)


def assert_starts_whole():
    llm = start()
    assert llm.get_default_sampling_params().top_k == 7
    assert llm.get_tokenizer().chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("failure", [429, 503, UNREACHABLE])
@pytest.mark.parametrize(
    "name", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"]
)
def test_a_failed_download_is_an_error(hub, name, failure):
    hub.failures[name] = failure
    reason = "no route" if failure == UNREACHABLE else f"the hub answered {failure}"
    with pytest.raises(ConfigError, match=f"{name} of '{MODEL}' could not be downloaded: {reason}"):
        start()
    hub.failures.clear()
    assert_starts_whole()


@pytest.mark.parametrize("failing", ["generation_config.json", "*"])
def test_cached_weights_do_not_excuse_a_failed_file(hub, tmp_path, failing):
    start()
    [cached] = tmp_path.glob("cache/*/snapshots/*/generation_config.json")
    cached.unlink()
    hub.failures[failing] = 503
    with pytest.raises(ConfigError, match="the hub answered 503"):
        start()


def test_a_file_that_does_not_exist_is_no_error(hub):
    (hub.repositories[MODEL] / "generation_config.json").unlink()
    assert start().get_default_sampling_params().top_k == 0


@pytest.mark.parametrize("outage", [503, UNREACHABLE, "offline mode"])
def test_a_cached_model_starts_without_the_hub(hub, outage, monkeypatch):
    start()
    hub.failures["*"] = outage if outage == 503 else UNREACHABLE
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline mode")
    assert_starts_whole()


def test_so_does_a_cached_tokenizer(hub, tiny):
    LLM(tiny("llama"), tokenizer=MODEL)
    hub.failures["*"] = UNREACHABLE
    assert LLM(tiny("llama"), tokenizer=MODEL).get_tokenizer().chat_template == CHAT_TEMPLATE


def test_full_weights_beside_an_adapter_include_it(hub, tiny, caplog):
    adapted, _ = peft_oracle.two_adapters(tiny("llama"))
    adapted.save_pretrained(hub.repositories[MODEL])
    weights = oracle.load(tiny("llama"), "float32")
    peft_oracle.assert_same_logprobs(start(), weights, random_prompts(9)[0])
    assert "taken to include it" in caplog.text


def test_an_adapter_and_its_base_come_from_the_hub(hub, tiny, tmp_path, monkeypatch):
    adapted, _ = peft_oracle.two_adapters(tiny("llama"))
    folder = tmp_path / "adapter"
    adapted.save_pretrained(folder)
    edit_config(folder, "adapter_config.json", base_model_name_or_path=MODEL)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{tiny('llama')}/{name}", folder)
    hub.repositories["someone/adapter"] = folder

    for is_offline in (False, True):  # as `octavo serve` fetches, and as its replicas then load
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        llm = start("someone/adapter")
        peft_oracle.assert_same_logprobs(llm, adapted, random_prompts(9)[0])
        assert llm.get_default_sampling_params().top_k == 7
