"""Small random checkpoints that pool, and transformers as their judge."""

import string
from functools import cache
from pathlib import Path

import torch
import transformers

from tests.support.tiny_models import EOS, VOCAB_SIZE

_ENCODER = {
    "hidden_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "intermediate_size": 72,
    "max_position_embeddings": 66,
}
ENCODERS = {
    "bert": _ENCODER,
    "distilbert": {"dim": 48, "n_heads": 4, "n_layers": 2, "hidden_dim": 72},
    "mpnet": _ENCODER,
    "roberta": _ENCODER | {"type_vocab_size": 1},
    "xlm-roberta": _ENCODER,
}
_CLASSES = {
    "body": transformers.AutoModel,
    "masked": transformers.AutoModelForMaskedLM,
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
}


def save_pooling_model(tiny, name, head, folder, **settings):
    """`name` is an encoder, or a tiny decoder."""
    if name in ENCODERS:
        config = transformers.AutoConfig.for_model(name, vocab_size=VOCAB_SIZE, **ENCODERS[name])
        tokenizer = _letter_tokenizer()
    else:
        config = transformers.AutoConfig.from_pretrained(tiny(name), pad_token_id=EOS)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(name))
    config.update({"num_labels": 3} | settings)

    model = _CLASSES[head].from_config(config)
    torch.manual_seed(0)
    for parameter_name, parameter in model.named_parameters():
        is_norm = parameter.ndim == 1 and parameter_name.endswith("weight")
        parameter.data.normal_(float(is_norm), 0.2)
        if parameter_name.endswith("A_log"):
            parameter.data -= 4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@cache
def peer(folder, head):
    return _CLASSES[head].from_pretrained(folder, attn_implementation="eager").eval()


@torch.inference_mode()
def expected(folder, head, token_ids, model=None, **inputs):
    """Logits, or for a body its hidden states."""
    inputs = {name: torch.tensor([values]) for name, values in inputs.items()}
    return (model or peer(folder, head))(torch.tensor([token_ids]), **inputs)[0][0].numpy()


def sentence_transformer(body, folder, mode="mean", more=(), **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    modules = [Transformer(body, max_seq_length=40), Pooling(48, mode), *more]
    model = SentenceTransformer(modules=modules, device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model, Path(folder)


def _letter_tokenizer():
    """Its pad token is 1, which RoBERTa's positions skip."""
    letters = string.ascii_lowercase
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
