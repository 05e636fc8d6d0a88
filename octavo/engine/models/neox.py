"""GPT-NeoX and Pythia: LayerNorm, rotary on a part of each head, and sublayers side by side."""

from typing import Any

from torch import Tensor

from octavo.engine.layers.attention import Rotary, SelfAttention
from octavo.engine.layers.batch import Batch, LayerCache
from octavo.engine.layers.blocks import Block, Stack
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.layers.rotary import max_positions, rotary_table
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.names import Naming
from octavo.engine.loading.sharding import Axis, Fused
from octavo.engine.models.hf_config import activation, context_length
from octavo.kernels.interface import AttentionSpec


class ParallelBlock(Block):
    """x + attention(norm(x)) + feed_forward(norm(x)): both sublayers read the same stream."""

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        attention_input = self.attention_norm(x, residual)
        attended = self.attention(attention_input, batch, cache)
        feed_forward_input = self.feed_forward_norm.alone(residual)
        residual += attended
        return self.feed_forward(feed_forward_input, batch)


class GPTNeoX:
    naming = Naming(
        "gpt_neox.",
        "gpt_neox.embed_in.weight",
        unneeded=r"\.attention\.(masked_)?bias$|rotary_emb\.inv_freq$",
        other_head_name="embed_out.weight",
    )

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        hidden = config.hidden_size
        self.heads = build.local_heads(config.num_attention_heads)
        self.kv_heads = self.heads
        self.head_dim = hidden // config.num_attention_heads
        self.max_length = context_length(max_length, max_positions(config))

        rotary = Rotary(rotary_table(config, self.head_dim, self.max_length).to(build.device))
        self._embed, self.head = build.vocabulary(
            "gpt_neox.embed_in", config.vocab_size, hidden, tied=config.tie_word_embeddings
        )
        layers = range(config.num_hidden_layers)
        blocks = [_block(config, build, f"gpt_neox.layers.{i}", rotary) for i in layers]
        final_norm = build.layer_norm("gpt_neox.final_layer_norm", hidden, config.layer_norm_eps)
        self.decoder = Stack(blocks, final_norm)

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        x = self._embed(batch)
        return self.decoder(x, batch, caches)


def _block(config: Any, build: LayerBuilder, name: str, rotary: Rotary) -> Block:
    hidden = config.hidden_size
    head_dim = hidden // config.num_attention_heads
    heads = Axis(config.num_attention_heads, head_dim)
    inner = Axis(config.intermediate_size)
    qkv = {f"{name}.attention.query_key_value": Fused([heads] * 3, interleaved=True)}
    bias = config.attention_bias
    eps = config.layer_norm_eps

    block_class = ParallelBlock if config.use_parallel_residual else Block
    return block_class(
        attention_norm=build.layer_norm(f"{name}.input_layernorm", hidden, eps),
        attention=SelfAttention(
            build.kernels,
            qkv=build.column_parallel(qkv, hidden, bias=bias),
            output=build.row_parallel(f"{name}.attention.dense", heads, hidden, bias=bias),
            spec=AttentionSpec(scale=head_dim**-0.5),
            rotary=rotary,
        ),
        feed_forward_norm=build.layer_norm(f"{name}.post_attention_layernorm", hidden, eps),
        feed_forward=FeedForward(
            build.kernels,
            up=build.column_parallel({f"{name}.mlp.dense_h_to_4h": inner}, hidden, bias=True),
            down=build.row_parallel(f"{name}.mlp.dense_4h_to_h", inner, hidden, bias=True),
            activation=activation(config.hidden_act),
            gated=False,
        ),
    )
