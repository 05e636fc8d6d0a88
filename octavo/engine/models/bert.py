"""BERT and its relatives: post-norm encoders with learned positions. They only pool."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.layers.attention import SelfAttention
from octavo.engine.layers.batch import Batch, Layer, LayerCache
from octavo.engine.layers.blocks import Block, PostNormStack
from octavo.engine.layers.distances import distance_buckets
from octavo.engine.layers.embedding import no_head
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.names import Naming
from octavo.engine.loading.sharding import Axis
from octavo.engine.models.hf_config import activation, context_length
from octavo.kernels.interface import AttentionSpec

_DISTILBERT_EPS = 1e-12
_MPNET_REACH = 128


class _BlockNames(NamedTuple):
    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    feed_forward_norm: str = "output.LayerNorm"


def _naming(root: str) -> Naming:
    return Naming(
        root,
        f"{root}embeddings.word_embeddings.weight",
        unneeded=r"_ids$|^(cls\.|lm_head\.|pre_classifier\.|vocab_)",  # buffers, and other heads
        renames=((r"\.gamma$", ".weight"), (r"\.beta$", ".bias")),
    )


class Bert:
    naming = _naming("bert.")
    names = _BlockNames()
    position_offset = 0  # the first rows of the position table that are unused
    classifier = ("bert.pooler.dense", "tanh", "classifier")  # a layer, its activation, and another

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        is_absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
        if getattr(config, "is_decoder", False) or not is_absolute:
            raise ConfigError("is_decoder and a relative position_embedding_type are not supported")

        self._config = config
        self._build = build
        hidden = config.hidden_size
        num_positions = config.max_position_embeddings
        self.heads = build.local_heads(config.num_attention_heads)
        self.kv_heads = self.heads
        self.head_dim = hidden // config.num_attention_heads
        self.max_length = context_length(max_length, num_positions - self.position_offset)
        self.head: Layer = no_head

        root = self.naming.root
        name = f"{root}embeddings"
        used_rows = slice(self.position_offset, None)
        self._embed = build.token_embedding(f"{name}.word_embeddings", config.vocab_size, hidden)
        self._embed_position = build.embedding(
            f"{name}.position_embeddings", num_positions, hidden, used_rows
        )
        self._num_types = getattr(config, "type_vocab_size", 0)
        if self._num_types:
            table = f"{name}.token_type_embeddings"
            self._embed_type = build.embedding(table, self._num_types, hidden)

        eps = getattr(config, "layer_norm_eps", _DISTILBERT_EPS)
        self._norm = partial(build.layer_norm, size=hidden, eps=eps)
        self._embedding_norm = self._norm(f"{name}.LayerNorm")
        spec = AttentionSpec(self.head_dim**-0.5, causal=False, distance_bias=self._bias())
        layers = (f"{root}{self.names.layers}.{i}" for i in range(config.num_hidden_layers))
        self.decoder = PostNormStack([self._block(layer, spec) for layer in layers])
        build.table.unread.append(f"{root}pooler.")  # unless it classifies

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        x = self._embed(batch)
        if self._num_types:
            assert batch.token_types is not None
            x = x + self._embed_type(torch.clamp(batch.token_types, max=self._num_types - 1))
        x = self._embedding_norm(self._embed_position(batch.positions), residual=x.float())
        return self.decoder(x, batch, caches)

    def _bias(self) -> Tensor | None:
        return None

    def _feed_forward_settings(self) -> tuple[int, str]:
        return self._config.intermediate_size, self._config.hidden_act

    def _block(self, name: str, spec: AttentionSpec) -> Block:
        build = self._build
        names = self.names
        hidden = self._config.hidden_size
        heads = Axis(self._config.num_attention_heads, self.head_dim)
        width, activation_name = self._feed_forward_settings()
        inner = Axis(width)
        qkv = {f"{name}.{part}": heads for part in names.qkv}
        return Block(
            attention=SelfAttention(
                build.kernels,
                qkv=build.column_parallel(qkv, hidden, bias=True),
                output=build.row_parallel(f"{name}.{names.output}", heads, hidden, bias=True),
                spec=spec,
            ),
            attention_norm=self._norm(f"{name}.{names.attention_norm}"),
            feed_forward=FeedForward(
                build.kernels,
                up=build.column_parallel({f"{name}.{names.up}": inner}, hidden, bias=True),
                down=build.row_parallel(f"{name}.{names.down}", inner, hidden, bias=True),
                activation=activation(activation_name),
                gated=False,
            ),
            feed_forward_norm=self._norm(f"{name}.{names.feed_forward_norm}"),
        )


class Roberta(Bert):
    naming = _naming("roberta.")
    position_offset = 2
    classifier = ("classifier.dense", "tanh", "classifier.out_proj")


class MPNet(Roberta):
    naming = _naming("mpnet.")
    names = _BlockNames(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    def _bias(self) -> Tensor:
        num_buckets = self._config.relative_attention_num_buckets
        return self._build.distance_bias(
            "mpnet.encoder.relative_attention_bias",
            num_buckets,
            self._config.num_attention_heads,
            distance_buckets(num_buckets, _MPNET_REACH, causal=False),
        )


class DistilBert(Bert):
    naming = _naming("distilbert.")
    names = _BlockNames(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        feed_forward_norm="output_layer_norm",
    )
    classifier = ("pre_classifier", "relu", "classifier")

    def _feed_forward_settings(self) -> tuple[int, str]:
        return self._config.hidden_dim, self._config.activation
