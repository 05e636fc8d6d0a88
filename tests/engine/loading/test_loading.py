import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from octavo import LLM, ConfigError, SamplingParams
from tests.support.tiny_models import edit_config, edit_weights


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "bfloat32"}, "'bfloat32' is not supported.*float32, float16, bfloat16"),
        ({"device": "tpu"}, "device 'tpu'"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"max_model_len": 257}, "only 256 positions"),
        ({"block_size": 0}, "block_size"),
        ({"num_kv_blocks": 10**13}, "do not fit"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"tensor_parallel_size": 3}, "4 heads and 2 KV heads divide only among 1, 2, 4 ranks"),
        ({"quantization": "awq"}, "quantization is 'awq', but"),
        ({"quantization": "bitsandbytes"}, "quantization 'bitsandbytes' is not supported"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype 'fp8_e5m2' is not supported"),
        ({"max_num_seq": 2}, "did you mean 'max_num_seqs'"),
    ],
)
def test_bad_options_are_named(tiny, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny("llama"), **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["MambaForCausalLM"]},
            "'MambaForCausalLM'.*GPT2LMHeadModel, .*LlamaForCausalLM, .*T5",
        ),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"architectures": None, "model_type": "vit"}, "'vit' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config has quant_method"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "'dynamic'",
        ),
        ({"num_hidden_layers": 3}, "lacks the weight model.layers.2"),
        ({"num_hidden_layers": 1}, "unexpected weights: model.layers.1"),
        ({"intermediate_size": 80}, r"gate_proj.weight has shape \(72, 48\)"),
        ({"intermediate_size": 10**12}, "gate_proj.weight has shape"),  # not a lack of memory
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ConfigError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "not valid JSON"),
        ("model.safetensors", None, "has no weights"),
        ("model.safetensors", b"version https://git-lfs", "damaged"),
        ("tokenizer.json", None, "skip_tokenizer_init"),
        ("tokenizer.json", b"{}", "tokenizer .* could not be loaded"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, file, content, message):
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        LLM(folder)


@pytest.mark.parametrize("zipped", [True, False])
def test_an_older_checkpoint_loads_but_runs_no_code(tiny, folder, zipped):
    weights, marker = load_file(folder / "model.safetensors"), folder / "ran"
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    params = SamplingParams(seed=0, logprobs=1)
    assert LLM(folder).generate("Hi", params) == LLM(tiny("llama")).generate("Hi", params)

    class Touch:
        def __reduce__(self):
            return Path.touch, (marker,)

    torch.save({"x": Touch()}, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ConfigError, match="more than tensors"):
        LLM(folder)
    assert not marker.exists()


def test_longrope_is_refused_beyond_its_short_context(tiny):
    with pytest.raises(ConfigError, match="'longrope' needs a max_model_len of at most 64"):
        LLM(tiny("phi3-longrope"))


def test_a_missing_shard_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama-biased"), tmp_path / "model")
    shard = sorted(folder.glob("model-*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ConfigError, match=shard.name):
        LLM(folder)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"nowhere.*not found"):
        LLM(tmp_path / "nowhere")


def test_integer_weights_are_refused(folder):
    name = "model.norm.weight"
    edit_weights(folder, lambda weights: weights.update({name: weights[name].to(torch.int8)}))
    with pytest.raises(ConfigError, match="quantization"):
        LLM(folder)


def test_vllm_style_options_are_accepted_on_a_cpu(tiny):
    llm = LLM(
        Path(tiny("gpt2")),
        dtype=torch.bfloat16,
        enforce_eager=True,
        gpu_memory_utilization=0.5,
        tensor_parallel_size=1,
    )
    assert len(llm.generate("Hi", SamplingParams(ignore_eos=True))[0].outputs[0].token_ids) == 16


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    shutil.copy(Path(tiny("t5"), "config.json"), tmp_path)
    llm = LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True)
    assert len(llm.generate([1, 2], SamplingParams(ignore_eos=True))[0].outputs[0].token_ids) == 16
