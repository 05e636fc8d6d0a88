"""A PEFT folder as the model. The judge is the PEFT model that was saved."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from octavo import LLM, AsyncLLM, ConfigError, InvalidRequestError, LoRARequest, SamplingParams
from octavo.engine.loading.source import fingerprint
from tests.support import oracle, peft_oracle
from tests.support.forking import forked_children
from tests.support.peft_oracle import assert_same_logprobs, trained
from tests.support.tiny_models import (
    EXPERT_FAMILIES,
    FAMILIES,
    VOCAB_SIZE,
    edit_config,
    random_prompts,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIG = "adapter_config.json"
PROMPT = [3, 5, *random_prompts(10)[0]]
GROWN = VOCAB_SIZE + 2
NEW_TOKENS = [VOCAB_SIZE, VOCAB_SIZE + 1]
# Each family's embedding, and a projection.
MODULES = {
    "llama": ("embed_tokens", "q_proj"),  # tied
    "llama-biased": ("embed_tokens", "q_proj"),  # not tied
    "gemma2": ("embed_tokens", "q_proj"),  # scales its embedding
    "gpt2": ("wte", "c_proj"),
    "gpt-neox": ("embed_in", "query_key_value"),
    "t5": ("embed_tokens", "q"),
}
PEFT_CANNOT_RUN = {"as TRL adds tokens": ("llama", "gemma2", "gpt2"), "saved and tied": ("t5",)}


def recipes(embedding, projection):
    both = [embedding, "lm_head"]
    return {
        "new tokens": {"vocab_size": GROWN},
        "saved head": {"modules_to_save": ["lm_head"]},
        "saved embedding": {"modules_to_save": [embedding]},
        "new tokens, saved head": {"vocab_size": GROWN, "modules_to_save": ["lm_head"]},
        "new tokens, saved embedding": {"vocab_size": GROWN, "modules_to_save": [embedding]},
        "new tokens, both saved": {"vocab_size": GROWN, "modules_to_save": both},
        "saved and tied": {"modules_to_save": [embedding], "ensure_weight_tying": True},
        "token rows": {"trainable_token_indices": [3, 5]},
        "new token rows": {"vocab_size": GROWN, "trainable_token_indices": [3, *NEW_TOKENS]},
        "rows of each": {"trainable_token_indices": {embedding: [3], "lm_head": [5, 7]}},
        "as TRL adds tokens": {
            "vocab_size": GROWN,
            "trainable_token_indices": {embedding: NEW_TOKENS},
            "modules_to_save": ["lm_head"],
        },
        "lora on the head": {"target_modules": [projection, "lm_head"]},
        "lora on the embedding": {"target_modules": [projection, embedding]},
        "lora on both": {"vocab_size": GROWN, "target_modules": both},
        "lora on both, tied": {"target_modules": [embedding], "ensure_weight_tying": True},
        "dora": {"target_modules": [projection, *both], "use_dora": True},
    }


def start(folder, **options):
    return LLM(folder, device="cpu", num_kv_blocks=8, **options)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        pytest.param(name, recipe, marks=() if name.startswith("llama") else pytest.mark.slow)
        for name in MODULES
        for recipe in recipes("", "")
        if name not in PEFT_CANNOT_RUN.get(recipe, ())
    ],
)
def test_whatever_peft_trains_is_merged(tiny, tmp_path, name, recipe):
    embedding, projection = MODULES[name]
    options = {"target_modules": [projection]} | recipes(embedding, projection)[recipe]
    adapted = trained(tiny(name), **options)
    adapted.save_pretrained(tmp_path)
    prompt = PROMPT + NEW_TOKENS if "vocab_size" in options else PROMPT
    assert_same_logprobs(start(tmp_path), adapted, prompt)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "flan-t5", "opt-350m", *FAMILIES])
def test_every_projection_of_every_family(tiny, tmp_path, name):
    options = {"use_rslora": True, "alpha_pattern": {r".*\.1\..*": 3}}
    targets = r".*self_attn\.._proj" if name in [*EXPERT_FAMILIES, "qwen3-next"] else "all-linear"
    adapted = trained(tiny(name), target_modules=targets, **options)
    adapted.save_pretrained(tmp_path)
    assert_same_logprobs(start(tmp_path), adapted, PROMPT)


def test_trained_biases_and_norms(tiny, tmp_path):
    options = {"bias": "all", "lora_bias": True, "modules_to_save": ["input_layernorm"]}
    adapted = trained(tiny("llama-biased"), target_modules=["v_proj", "down_proj"], **options)
    adapted.save_pretrained(tmp_path)
    assert_same_logprobs(start(tmp_path), adapted, PROMPT)


def test_new_tokens_that_were_all_trained_need_no_saved_embedding(tiny, tmp_path):
    options = {"target_modules": ["q_proj"], "trainable_token_indices": NEW_TOKENS}
    adapted = trained(tiny("llama"), GROWN, **options)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_same_logprobs(start(tmp_path), adapted, PROMPT + NEW_TOKENS)


@pytest.mark.slow
def test_two_ranks_and_a_request_with_another_adapter(tiny, tmp_path):
    options = {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]}
    adapted = trained(tiny("gpt2"), GROWN, **options)
    adapted.save_pretrained(tmp_path / "model")
    [request, _] = peft_oracle.lora_requests(tiny("gpt2"))
    with forked_children(), start(tmp_path / "model", tensor_parallel_size=2) as llm:
        assert_same_logprobs(llm, adapted, PROMPT + NEW_TOKENS)
        both = peft.PeftModel.from_pretrained(adapted.merge_and_unload(), request.lora_path)
        assert_same_logprobs(llm, both, PROMPT, lora_request=request)


async def test_its_own_tokenizer_wins_and_its_new_end_token_stops(tiny, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    tokenizer.add_tokens([f"<{number}>" for number in range(6)])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    assert tokenizer.eos_token_id == GROWN - 1
    trained(tiny("llama"), GROWN, target_modules=["q_proj"]).save_pretrained(tmp_path)
    assert "<end>" not in start(tmp_path).get_tokenizer().get_vocab()  # the base's

    tokenizer.save_pretrained(tmp_path)
    with forked_children():
        llm = AsyncLLM(tmp_path, device="cpu")
    async with llm:
        params = SamplingParams(logit_bias={tokenizer.eos_token_id: 100})
        [output] = [output async for output in llm.generate("<end>", params)]
    assert output.prompt_token_ids[-1:] == output.outputs[0].token_ids == [GROWN - 1]


@pytest.fixture
def adapted(tiny):
    return peft_oracle.two_adapters(tiny("llama"))[1]


@pytest.fixture
def folder(adapted, tmp_path):
    adapted.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def assert_runs_both_ways(tiny, folder, adapted):
    assert_same_logprobs(start(folder), adapted, PROMPT)
    request = LoRARequest("a", 1, folder)
    assert_same_logprobs(start(tiny("llama")), adapted, PROMPT, lora_request=request)


def test_wrappers_and_a_value_head(tiny, folder, adapted):
    def wrap(tensors):
        inner = ".0._fsdp_wrapped_module._checkpoint_wrapped_module."
        wrapped = {f"_orig_mod.{name.replace('.0.', inner)}": t for name, t in tensors.items()}
        return wrapped | {"v_head.summary.weight": torch.ones(1, 48)}

    edit_tensors(folder, wrap)
    assert_runs_both_ways(tiny, folder, adapted)


@pytest.mark.slow
def test_a_pickled_adapter_loads_but_runs_no_code(tiny, tmp_path, adapted):
    adapted.save_pretrained(tmp_path, safe_serialization=False)
    assert_runs_both_ways(tiny, tmp_path, adapted)

    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"x": Touch()}, tmp_path / "adapter_model.bin")
    with pytest.raises(ConfigError, match="more than tensors"):
        start(tmp_path)
    with pytest.raises(InvalidRequestError, match="more than tensors"):
        start(tiny("llama")).generate(PROMPT, lora_request=LoRARequest("a", 1, tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("init", [False, "gaussian", "mica", "nora", "orthogonal"])
def test_an_initialization_that_keeps_the_base(tiny, tmp_path, init):
    adapted = trained(tiny("llama"), target_modules=["v_proj"], init_lora_weights=init)
    adapted.save_pretrained(tmp_path)
    edit_config(tmp_path, CONFIG, a_future_option=False, another=None)
    assert_runs_both_ways(tiny, tmp_path, adapted)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("init_lora_weights", init) for init in ("astra", "corda", "olora", "pissa", "new")),
        ("kasa_config", {"beta": 1}),
        ("alora_invocation_tokens", [1]),
        ("use_something_new", True),
        ("peft_type", "IA3"),
    ],
)
def test_what_is_not_known_to_be_plain_lora_is_refused_both_ways(tiny, folder, option, value):
    edit_config(folder, CONFIG, **{option: value})
    with pytest.raises(ConfigError, match=option):
        start(folder)
    with pytest.raises(InvalidRequestError, match=option):
        start(tiny("llama")).generate(PROMPT, lora_request=LoRARequest("a", 1, folder))


@pytest.mark.parametrize(
    "recipe", ["new tokens", "saved head", "token rows", "lora on the head", "dora"]
)
@pytest.mark.parametrize("save_embedding_layers", ["auto", False])
def test_a_request_names_the_way_out(tiny, tmp_path, recipe, save_embedding_layers):
    options = {"target_modules": ["q_proj"]} | recipes(*MODULES["llama"])[recipe]
    saves_embeddings = save_embedding_layers or recipe == "new tokens"
    trained(tiny("llama"), **options).save_pretrained(
        tmp_path, save_embedding_layers=saves_embeddings
    )
    with pytest.raises(InvalidRequestError, match="name its folder as the model"):
        start(tiny("llama")).generate(PROMPT, lora_request=LoRARequest("a", 1, tmp_path))


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        ("llama-biased", {}, "is for another model: it does not fit model.layers.0"),
        ("gpt2", {}, "which its base model lacks"),
        ("llama", {"base_model_name_or_path": None}, "names no base model"),
        ("llama", {"base_model_name_or_path": "/gone/base"}, "'/gone/base'.*base_model_name_or"),
        ("llama", {"task_type": "SEQ_CLS"}, "task_type SEQ_CLS"),
        ("llama", {"use_dora": True}, "lora_magnitude_vector"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny, folder, base, changes, message):
    edit_config(folder, CONFIG, **{"base_model_name_or_path": tiny(base)} | changes)
    with pytest.raises(ConfigError, match=message):
        start(folder)


def test_an_adapter_whose_shards_were_not_gathered_is_refused(folder):
    edit_tensors(folder, lambda tensors: {name: torch.empty(0) for name in tensors})
    with pytest.raises(ConfigError, match="never gathered"):
        start(folder)


def test_a_template_without_its_tokenizer_is_not_passed_over(folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(ConfigError, match=r"has chat_template\.jinja, but no vocabulary"):
        start(folder)


def test_a_folder_with_a_config_or_with_weights_besides(tiny, folder, adapted, caplog):
    shutil.copy(f"{tiny('llama')}/config.json", folder)
    assert_same_logprobs(start(folder), adapted, PROMPT)

    shutil.copytree(tiny("llama"), folder, dirs_exist_ok=True)
    edit_config(folder, CONFIG, base_model_name_or_path="/gone/base")
    assert_same_logprobs(start(folder), oracle.load.__wrapped__(folder, "float32"), PROMPT)
    assert "holds full weights and an adapter" in caplog.text

    (folder / "adapter_model.safetensors").unlink()
    assert_same_logprobs(start(folder), oracle.load(tiny("llama"), "float32"), PROMPT)


def test_a_deployment_is_known_by_the_adapter_and_by_its_base(tiny, folder, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    edit_config(folder, CONFIG, base_model_name_or_path=str(base))
    fingerprints = {fingerprint(str(base)), fingerprint(str(folder))}
    edit_tensors(folder, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    fingerprints.add(fingerprint(str(folder)))
    edit_config(base, rms_norm_eps=1e-3)
    fingerprints.add(fingerprint(str(folder)))
    assert len(fingerprints - {None}) == 4
