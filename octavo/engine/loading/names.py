"""The names of stored tensors: as trainers save them, and as models declare them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from octavo.engine.errors import ConfigError

T = TypeVar("T")

HEAD = "lm_head.weight"

# torch.compile, FSDP and activation checkpointing wrap any module. DDP and TRL wrap the whole.
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.|pretrained_model\.)+")
# A multimodal checkpoint holds its text model under one of these, beside what other media need.
_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?")
_VISION = re.compile(
    r"(model\.)?(vision_tower|vision_embedder|multi_modal_projector|visual|embed_vision"
    r"|audio_tower|embed_audio)\."
)
# Trained beside the language model's head, which never sees their output.
VALUE_HEADS = ("v_head.", "value_head.")
_OTHER_HEADS = (*VALUE_HEADS, "score.", "classifier.", "multiple_choice_head.")


@dataclass(frozen=True)
class Naming:
    """How one family names its weights. Models declare them by transformers' current names."""

    root: str  # starts every name but the head's, unless the model was saved without its head
    embedding: str
    unneeded: str  # a pattern for stored tensors that the model does not read
    tied: tuple[str, ...] = ()  # weights that are the embedding, unless they are stored and differ
    transposed: str | None = None  # a pattern for matrices that are stored as [in, out]
    other_head_name: str | None = None
    renames: tuple[tuple[str, str], ...] = ()  # patterns in stored names, and their replacements
    # Its fused experts are [experts, in, out], and each gate lies beside its up. They stay fused.
    has_paired_experts: bool = False
    # Endings of weights that are not trained. An update may lack them, as `named_parameters` does.
    buffers: tuple[str, ...] = ()
    own_heads: tuple[str, ...] = ()  # beginnings of the names of a pooling model's last layers

    def with_tied_head(self) -> Self:
        return self if HEAD in self.tied else replace(self, tied=(*self.tied, HEAD))

    def renamed(self, tensors: Mapping[str, T]) -> dict[str, T]:
        """By their standard names, without those that are not needed."""
        bare_names = {name: unwrapped(name) for name in tensors}
        has_root = self.has_root(bare_names.values())
        renamed: dict[str, T] = {}
        for stored_name, bare_name in bare_names.items():
            name = self.standard(bare_name, has_root)
            if bare_name.startswith(self.own_heads):
                name = bare_name
            elif is_other_head(bare_name) or is_vision(bare_name) or re.search(self.unneeded, name):
                continue
            if name in renamed:
                raise ConfigError(f"the checkpoint has the weight {name} twice: see {stored_name}")
            renamed[name] = tensors[stored_name]
        return renamed

    def has_root(self, names: Collection[str]) -> bool:
        return any(in_text_model(name).startswith(self.root) for name in names)

    def standard(self, name: str, has_root: bool) -> str:
        name = in_text_model(name)
        if name == self.other_head_name:
            return HEAD
        if name.startswith("lm_head."):
            return name
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name if has_root else self.root + name


def unwrapped(name: str) -> str:
    """Without the names of the wrappers that held the module in training."""
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", name))


def in_text_model(name: str) -> str:
    """As the text model of a multimodal checkpoint would name it, if it were saved alone."""
    inner = _TEXT_MODEL.sub("", name)
    return inner if inner == name or inner.startswith("lm_head") else f"model.{inner}"


def is_vision(name: str) -> bool:
    return _VISION.match(name) is not None


def is_other_head(name: str) -> bool:
    return name.startswith(_OTHER_HEADS)
