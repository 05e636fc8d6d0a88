"""transformers, in float32, as the judge of tokens and logprobs."""

from functools import lru_cache

import numpy as np
import torch
import transformers


@lru_cache(maxsize=2)
def load(model, dtype):
    seq2seq = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return auto.from_pretrained(model, dtype=dtype, **eager).eval()


@torch.inference_mode()
def logits(model, token_ids, encoder_token_ids=None, dtype="float32"):
    """Row i predicts token i + 1."""
    peer, inputs = load(model, dtype), torch.tensor([token_ids])
    if encoder_token_ids is None:
        return peer(inputs).logits[0].float()
    return peer(torch.tensor([encoder_token_ids]), decoder_input_ids=inputs).logits[0].float()


def sampled_logprobs(model, prompt, token_ids):
    """Of `token_ids`, as the continuation of `prompt`."""
    rows = logits(model, prompt + token_ids)[len(prompt) - 1 : -1].log_softmax(dim=-1)
    return rows[range(len(token_ids)), token_ids].tolist()


def beams(model, prompt, width, max_tokens, **options):
    """The new tokens of each beam, best first, with its score."""
    peer, inputs = load(model, "float32"), torch.tensor([prompt])
    found = peer.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    start = 1 if peer.config.is_encoder_decoder else len(prompt)
    lengths = (found.beam_indices >= 0).sum(dim=1).tolist()
    tokens = [
        row[start : start + n] for row, n in zip(found.sequences.tolist(), lengths, strict=True)
    ]
    return tokens, found.sequences_scores.tolist()


def greedy(model, prompt, max_tokens):
    peer = load(model, "float32")
    inputs = torch.tensor([prompt])
    tokens = peer.generate(
        inputs, attention_mask=torch.ones_like(inputs), do_sample=False, max_new_tokens=max_tokens
    )
    return tokens[0, 1 if peer.config.is_encoder_decoder else len(prompt) :].tolist()


def assert_greedy(model, output, max_tokens):
    """What comparing with `greedy` checks, in one forward pass instead of one per token."""
    prompt, source = _prompt_and_source(output)
    token_ids = output.outputs[0].token_ids
    expected = _logprobs(model, tuple(prompt + token_ids), source and tuple(source))
    assert token_ids == expected[len(prompt) - 1 : -1].argmax(axis=1).tolist()

    generation = load(model, "float32").generation_config
    assert source is None or prompt == [generation.decoder_start_token_id]
    end_tokens = np.atleast_1d(generation.eos_token_id)
    ends = [count for count, token_id in enumerate(token_ids, 1) if token_id in end_tokens]
    assert len(token_ids) == min([*ends, max_tokens])


def assert_logprobs_match(model, output, tolerance=1e-3):
    """Check every reported logprob, alternative and rank, on the engine's own tokens."""
    prompt, source = _prompt_and_source(output)
    for sample in output.outputs:
        token_ids = prompt + sample.token_ids
        expected = _logprobs(model, tuple(token_ids), source and tuple(source))
        reported = dict(enumerate(sample.logprobs or (), start=len(prompt)))
        assert len(reported) == (0 if sample.logprobs is None else len(sample.token_ids))
        if output.prompt_logprobs is not None:
            assert len(output.prompt_logprobs) == len(prompt)
            assert output.prompt_logprobs[0] is None
            reported |= dict(enumerate(output.prompt_logprobs[1:], start=1))
        for position, entries in reported.items():
            assert next(iter(entries)) == token_ids[position]
            for token_id, entry in entries.items():
                _assert_entry_matches(entry, token_id, expected[position - 1], tolerance)


def _assert_entry_matches(entry, token_id, row, tolerance):
    expected = row[token_id]
    assert abs(entry - float(expected)) <= tolerance, f"{token_id}: {entry} is not {expected}"
    surely_better = np.count_nonzero(row > expected + 2 * tolerance)
    perhaps_as_good = np.count_nonzero(row >= expected - 2 * tolerance)
    assert surely_better < entry.rank <= perhaps_as_good, f"{token_id} has rank {entry.rank}"


def rounding_error(model, output, dtype):
    """How far transformers' own logprobs move in `dtype`, on this output's tokens."""
    prompt, source = _prompt_and_source(output)
    token_ids = prompt + output.outputs[0].token_ids
    half, full = (logits(model, token_ids, source, each) for each in (dtype, "float32"))
    return (half.log_softmax(dim=-1) - full.log_softmax(dim=-1)).abs().max().item()


@lru_cache(maxsize=12)  # the same tokens come back under each setting
def _logprobs(model, token_ids, source):
    return logits(model, token_ids, source).log_softmax(dim=-1).numpy()


def _prompt_and_source(output):
    if output.decoder_prompt_token_ids:
        return output.decoder_prompt_token_ids, output.prompt_token_ids
    return output.prompt_token_ids, None
