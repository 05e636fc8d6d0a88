"""The text model of a checkpoint that also sees images."""

from copy import deepcopy

import pytest
import torch
import transformers

from octavo import LLM, InvalidRequestError, LoRARequest, SamplingParams
from tests.support import peft_oracle
from tests.support.quantized_models import save_quantized
from tests.support.tiny_models import random_prompts

[PROMPT] = random_prompts(30)
PARAMS = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}


TOWERS = {
    "mistral3": {"vision_config": VISION | {"model_type": "pixtral"}},
    "qwen3_5": {
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 48,
            "num_position_embeddings": 4,
        }
    },
    "gemma4_unified": {
        "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4},
        "audio_config": {},
    },
    "gemma4": {
        "vision_config": VISION
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        "audio_config": {
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "output_proj_dims": 16,
        },
    },
}


def save_multimodal(kind, text_folder, folder, is_tied, **options):
    text_config = transformers.AutoConfig.from_pretrained(text_folder).to_dict()
    text_config |= {"architectures": None, "final_logit_softcapping": None, "pad_token_id": 0}
    towers = {"vision_config": VISION} | TOWERS.get(kind.removesuffix("_moe"), {})
    config = transformers.AutoConfig.for_model(
        kind, text_config=text_config, tie_word_embeddings=is_tied, **deepcopy(towers)
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    ).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(float(parameter.ndim == 1), 0.2)
    model.save_pretrained(folder, **options)
    transformers.AutoTokenizer.from_pretrained(text_folder).save_pretrained(folder)
    return model


def assert_matches(llm, model, **options):
    [output] = llm.generate(PROMPT, PARAMS, **options)
    [sample] = output.outputs
    expected = peft_oracle.logprobs(model, PROMPT, sample.token_ids)
    assert sample.logprobs.arrays.logprobs[:, 0].tolist() == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("save_original_format", [True, False])
@pytest.mark.parametrize(
    ("kind", "text", "is_tied"),
    [
        ("gemma3", "gemma3", True),
        ("mistral3", "mistral", False),
        ("mistral3", "ministral3", True),
        ("qwen3_5", "qwen3.5", True),
        ("qwen3_5_moe", "qwen3.5-moe", False),
        ("gemma4", "gemma4", True),
        ("gemma4", "gemma4-moe", True),
        ("gemma4_unified", "gemma4-unified", True),
    ],
)
def test_the_text_model_matches_transformers(
    tiny, tmp_path, kind, text, is_tied, save_original_format
):
    options = {"save_original_format": save_original_format}
    model = save_multimodal(kind, tiny(text), tmp_path, is_tied, **options)
    assert_matches(LLM(tmp_path, device="cpu"), model)


def test_quantized_with_its_vision_tower(tiny, tmp_path):
    save_multimodal("mistral3", tiny("ministral3"), tmp_path / "source", is_tied=False)
    folder, plain = save_quantized(tmp_path / "source", tmp_path, "fp8 tensor")
    model = transformers.AutoModelForImageTextToText.from_pretrained(plain)
    assert_matches(LLM(folder, device="cpu"), model)


def test_an_adapter_that_also_targets_the_vision_tower(tiny, tmp_path):
    import peft

    model = save_multimodal("gemma3", tiny("gemma3"), tmp_path / "base", is_tied=True)
    model.name_or_path = str(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "lora")
    lora = LoRARequest("a", 1, tmp_path / "lora")
    assert_matches(LLM(tmp_path / "base", device="cpu"), adapted, lora_request=lora)
    assert_matches(LLM(tmp_path / "lora", device="cpu"), adapted)


def test_the_chat_template_may_be_only_the_processors(tiny, tmp_path):
    save_multimodal("mistral3", tiny("mistral"), tmp_path, is_tied=False)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "[{{ messages[0].content }}]"}')
    llm = LLM(tmp_path, device="cpu")
    [output] = llm.chat([{"role": "user", "content": "Hi"}], PARAMS)
    assert llm.get_tokenizer().decode(output.prompt_token_ids) == "[Hi]"


def test_images_are_refused_by_name(tiny, tmp_path):
    save_multimodal("gemma3", tiny("gemma3"), tmp_path, is_tied=True)
    llm = LLM(tmp_path, device="cpu")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(InvalidRequestError, match="only text parts, and not 'image_url'"):
        llm.chat([{"role": "user", "content": [image]}])
    with pytest.raises(InvalidRequestError, match="multi_modal_data"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": b""}})
