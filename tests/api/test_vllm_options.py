"""vLLM's options are accepted where they change no result, and refused by name otherwise."""

import shutil

import pytest
from typer.testing import CliRunner

from octavo import LLM, ConfigError, InvalidRequestError, SamplingParams
from octavo.cli.main import app
from octavo.cluster.config.options import ModelConfig

HARMLESS = {
    "swap_space": 4,
    "disable_log_stats": True,
    "tokenizer_mode": "auto",
    "quantization": None,
    "pipeline_parallel_size": 1,
    "enable_chunked_prefill": False,
    "distributed_executor_backend": "mp",
    "kv_cache_dtype": "auto",
    "load_format": "safetensors",
    "revision": "main",
    "tokenizer_revision": "main",
}
HARMFUL = {
    "tokenizer_mode": "slow",
    "pipeline_parallel_size": 2,
    "hf_overrides": {"rope_theta": 1},
    "tokenizer_revision": "v2",
    "swap_spaces": 4,
}


def test_a_script_gives_the_same_result_with_them(tiny):
    plain = LLM(tiny("llama")).generate("Hi", SamplingParams(seed=0, n=2))
    llm = LLM(tiny("llama"), **HARMLESS, max_num_seqs=None, served_model_name="m")
    params = SamplingParams(seed=0, n=2, best_of=2, use_beam_search=False, logits_processors=None)
    assert llm.generate("Hi", params) == plain


def test_a_configuration_file_takes_them():
    config = ModelConfig.parse({"model": "m", "engine": HARMLESS})
    own = {"revision": "main", "load_format": "safetensors"}
    plain = ModelConfig.parse({"model": "m", "engine": own})
    assert config.engine_config() == plain.engine_config()


@pytest.mark.parametrize(("name", "value"), HARMFUL.items())
def test_other_values_and_typos_are_refused(name, value):
    with pytest.raises(ConfigError, match=f"option '{name}' is not supported"):
        LLM("m", **{name: value})
    with pytest.raises(ConfigError, match=f"option '{name}' is not supported"):
        ModelConfig.parse({"model": "m", "engine": {name: value}})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("best_of", 3),
        ("allowed_token_ids", [1]),
        ("logits_processors", [print]),
        ("spaces_between_special_tokens", False),
        ("use_beam_search", True),
    ],
)
def test_so_are_sampling_options(name, value):
    with pytest.raises(InvalidRequestError, match=f"^{name} is not supported"):
        SamplingParams(**{name: value})


def test_safetensors_means_no_pickle(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="load_format is safetensors, but"):
        LLM(folder, load_format="safetensors")


def test_flags(tiny):
    def run(*flags):
        arguments = ["generate", tiny("llama"), "Hi", *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    flags = ["--swap-space", "4", "--disable-log-stats", "--pipeline-parallel-size", "1"]
    assert run(*flags, "--no-enable-chunked-prefill") == run() != ""
    for flag in (["--tokenizer-mode", "slow"], ["--enable-prompt-embeds"]):
        with pytest.raises(ConfigError, match="is not supported with"):
            run(*flag)
