"""A model of any family, with the layers that turn its hidden states into labels or embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from octavo.engine.layers.batch import Layer
from octavo.engine.layers.embedding import no_head
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.names import Naming
from octavo.engine.models.bert import Bert
from octavo.engine.models.interface import Model
from octavo.engine.pooling import PoolerSpec

_CLASSIFIERS = ("score.", "classifier.", "pre_classifier.")


def pooling_naming(naming: Naming, spec: PoolerSpec) -> Naming:
    prefixes = tuple(f"{module.folder}." for module in spec.dense)
    # Dense modules have files of their own, which an update of the transformer does not bring.
    buffers = naming.buffers
    for prefix in prefixes:
        buffers += (f"{prefix}linear.weight", f"{prefix}linear.bias")
    naming = replace(naming, own_heads=_CLASSIFIERS if spec.labels else prefixes, buffers=buffers)
    if spec.may_generate:
        return naming
    return replace(naming, unneeded=rf"{naming.unneeded}|^lm_head\.")


class PooledModel:
    """Implements `Model`. Its own layers are small, so every rank holds them whole, in float32."""

    def __init__(
        self,
        build_body: Callable[[LayerBuilder], Model],
        spec: PoolerSpec,
        hidden_size: int,
        generates: bool,
        build: LayerBuilder,
    ) -> None:
        body = build_body(replace(build, has_head=generates))
        self.spec = spec
        self.heads = body.heads
        self.kv_heads = body.kv_heads
        self.head_dim = body.head_dim
        self.max_length = body.max_length
        self.head = body.head if generates else no_head
        self.decoder = body.decoder
        self.forward = body.forward

        build = build.with_dtype(torch.float32)
        if spec.labels:
            self.of_pooled = _chain(_classifier(body, spec, hidden_size, build))
            self.of_token = self.of_pooled
        else:
            self.of_pooled = _chain(_dense_layers(spec, build))
            self.of_token = _chain([])


def _classifier(body: Model, spec: PoolerSpec, hidden: int, build: LayerBuilder) -> list[Layer]:
    if isinstance(body, Bert) and "classify" in spec.tasks:
        first, activation, last = body.classifier
        return [
            build.replicated(first, hidden, hidden, bias=True),
            getattr(torch, activation),
            build.replicated(last, spec.width, hidden, bias=True),
        ]
    stored = build.table.headers
    name = "classifier" if "classifier.weight" in stored else "score"
    return [build.replicated(name, spec.width, hidden, bias=f"{name}.bias" in stored)]


def _dense_layers(spec: PoolerSpec, build: LayerBuilder) -> list[Layer]:
    layers: list[Layer] = []
    for module in spec.dense:
        name = f"{module.folder}.linear"
        layers.append(build.replicated(name, module.outputs, module.inputs, bias=module.has_bias))
        if module.has_tanh:
            layers.append(torch.tanh)
    return layers


def _chain(layers: Sequence[Layer]) -> Layer:
    def run(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x)
        return x

    return run
