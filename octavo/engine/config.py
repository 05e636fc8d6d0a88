"""The engine's options. `LLM`, the command line's flags and Serve YAML all come from this class."""

import difflib
import os
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from octavo.engine.errors import ConfigError
from octavo.engine.speculative_config import SpeculativeConfig
from octavo.engine.vllm_options import without_vllm_options

DTYPES = ("auto", "float32", "float16", "bfloat16")
KERNEL_BACKENDS = ("auto", "reference", "cpu", "triton")
LOAD_FORMATS = ("auto", "safetensors", "dummy")
KV_CACHE_DTYPES = ("auto", "fp8")
AT_LOAD = ("int8", "fp8")
# The other values only name the checkpoint's own method, in vLLM's words.
QUANTIZATIONS = {
    **{name: name for name in (*AT_LOAD, "awq", "compressed-tensors", "gptq", "modelopt", "mxfp4")},
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "modelopt_fp4": "modelopt",
}
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass
class EngineConfig:
    model: str
    tokenizer: str | None = _option(
        None, "Hub name or folder of the tokenizer, if not the model's."
    )
    revision: str | None = _option(None, "Branch, tag or commit of the model on the hub.")
    trust_remote_code: bool = _option(False, "Let the tokenizer's repository run its own code.")
    skip_tokenizer_init: bool = _option(False, "Load no tokenizer: token ids in, token ids out.")
    load_format: str = _option(
        "auto", "safetensors reads no .bin file. dummy makes random weights, for benchmarks."
    )
    dtype: str = _option(
        "auto", "float32, float16 or bfloat16. auto: float32 on a CPU, the checkpoint's on a GPU."
    )
    device: str = _option("auto", "cpu, cuda or cuda:N. auto: a GPU if there is one.")
    tensor_parallel_size: int = _option(1, "Ranks that share the model, each with a GPU.")
    gpu_memory_utilization: float = _option(0.9, "Share of the GPU's memory that the engine uses.")
    cpu_memory_utilization: float = _option(
        0.25, "On a CPU, the share of free memory that the KV cache may grow to."
    )
    num_kv_blocks: int | None = _option(None, "Size of the KV cache, instead of measuring memory.")
    block_size: int = _option(16, "Tokens per KV block.")
    max_model_len: int | None = _option(None, "Limit on prompt plus output. Default: the model's.")
    max_num_seqs: int = _option(256, "Most sequences that run at once.")
    max_num_batched_tokens: int | None = _option(
        None, "Token budget of a step. Default: 8192 on a GPU, 512 on a CPU (encoders: 2048)."
    )
    enable_prefix_caching: bool = _option(True, "Reuse the KV of prefixes seen before.")
    enforce_eager: bool = _option(False, "Use no CUDA graphs, and on a CPU no recorded steps.")
    overlap_steps: bool | None = _option(
        None, "Launch a step before reading the last one's result. Default: on a GPU."
    )
    kernel_backend: str = _option("auto", "cpu, triton or reference. auto: the device's tuned one.")
    generation_config: str = _option(
        "auto", "auto: the checkpoint's sampling settings are the defaults. none: they are not."
    )
    max_logprobs: int = _option(20, "Most alternatives a request may ask for at one position.")
    max_logits_bytes: int = _option(2**29, "Most bytes of logits that one request may return.")
    prompt_lookup_tokens: int = _option(
        0, "Draft up to this many tokens a step from earlier text. The output stays the same."
    )
    enable_lora: bool = _option(True, "Let requests use LoRA adapters. A GPU reserves their slots.")
    max_loras: int = _option(8, "Most adapters in one batch.")
    max_lora_rank: int = _option(64, "Largest rank of an adapter.")
    max_lora_bytes: int = _option(2**31, "Most bytes of adapters, in float32, kept in host memory.")
    stall_timeout_s: float = _option(
        120.0, "An engine or rank that makes no progress for this long counts as lost."
    )
    seed: int | None = _option(None, "From it, requests without a seed draw theirs.")
    batch_invariant: bool = _option(
        False, "A request's numbers are the same to the bit, whatever runs beside it. Slower."
    )
    quantization: str | None = _option(
        None, "int8 or fp8: quantize plain weights at load. A quantized checkpoint needs no option."
    )
    kv_cache_dtype: str = _option("auto", "fp8 keeps KV in one byte a value. auto: in dtype.")
    enable_expert_parallel: bool = _option(
        False, "Ranks hold whole experts, instead of a slice of each."
    )
    speculative_config: dict[str, Any] | None = _option(  # noqa: RUF009 (it makes a field)
        None,
        'Draft with a small model or the MTP layer: {"model": NAME} or {"method": "mtp"}, and'
        " num_speculative_tokens. The output stays the same.",
    )
    reasoning_parser: str | None = _option(
        None, "How the model marks its reasoning, such as qwen3 or none. Default: detected."
    )
    tool_call_parser: str | None = _option(
        None, "How it writes calls, such as hermes, mistral or qwen3_xml. Default: detected."
    )
    runner: str = _option("auto", "generate, or pooling to embed or classify. auto: detected.")
    convert: str = _option("auto", "embed or classify: pool so, whatever the architecture says.")
    pooler_config: dict[str, Any] | None = _option(  # noqa: RUF009
        None, "Overrides what is detected: pooling_type, use_activation and is_matryoshka."
    )
    kv_offloading_size: float | None = _option(
        None, "GiB of host memory, over all ranks, for the prefixes that the KV cache evicts."
    )

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Like the constructor, but as lenient as vLLM's scripts need, and with hints for typos."""
        options = without_vllm_options(options)
        options.pop("served_model_name", None)  # only a server has a name
        if options.get("model") is None:
            raise ConfigError("model must be given")
        known = [option.name for option in fields(cls)]
        for name in options:
            if name not in known:
                raise ConfigError(unknown_option_message(name, known))
        return cls(**{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        self.model = os.fspath(self.model)
        self.tokenizer = self.tokenizer and os.fspath(self.tokenizer)
        self.device = str(self.device)
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPE_ALIASES.get(dtype, dtype)
        if self.kv_cache_dtype == "fp8_e4m3":  # vLLM's other word for it
            self.kv_cache_dtype = "fp8"
        for option in fields(self):
            if option.type in (bool, bool | None):
                self._normalize_flag(option.name, option.default)
        self._check_values()
        if self.speculative_config is not None:
            self.speculative_config = asdict(SpeculativeConfig.parse(self.speculative_config))
            self.for_draft()  # which checks its options

    @property
    def speculation(self) -> SpeculativeConfig | None:
        given = self.speculative_config
        return None if given is None else SpeculativeConfig(**given)

    def for_draft(self) -> "EngineConfig | None":
        """The options of a draft model, if there is one. It runs whole on the first rank."""
        speculation = self.speculation
        if speculation is None or speculation.model is None:
            return None
        return replace(
            self,
            model=speculation.model,
            revision=speculation.revision,
            quantization=speculation.quantization,
            speculative_config=None,
            tensor_parallel_size=1,
            enable_expert_parallel=False,
            enable_lora=False,
            generation_config="none",
            kv_offloading_size=None,
        )

    def _check_values(self) -> None:
        if self.seed is not None and not isinstance(self.seed, int):
            raise ConfigError(f"seed must be an integer, got {self.seed!r}")
        self._check_choice("dtype", DTYPES)
        self._check_choice("kv_cache_dtype", KV_CACHE_DTYPES)
        if self.quantization is not None:
            self._check_choice("quantization", tuple(QUANTIZATIONS))
        self._check_choice("kernel_backend", KERNEL_BACKENDS)
        if self.batch_invariant and self.kernel_backend == "reference":
            raise ConfigError("batch_invariant is not supported with kernel_backend 'reference'")
        self._check_choice("generation_config", ("auto", "none", "vllm"))  # vLLM's word for none
        self._check_choice("load_format", LOAD_FORMATS)
        self._check_choice("runner", ("auto", "generate", "pooling"))
        self._check_choice("convert", ("auto", "none", "embed", "classify"))
        if not isinstance(self.pooler_config, dict | None):
            raise ConfigError(f"pooler_config must be a mapping, got {self.pooler_config!r}")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise ConfigError(
                f"device {self.device!r} is not supported; use auto, cpu, cuda or cuda:N"
            )
        self._check_count("tensor_parallel_size", minimum=1)
        for name in ("num_kv_blocks", "max_model_len", "max_num_batched_tokens"):
            if getattr(self, name) is not None:
                self._check_count(name, minimum=1)
        for name in ("block_size", "max_num_seqs", "max_loras", "max_lora_rank"):
            self._check_count(name, minimum=1)
        for name in ("max_logprobs", "max_logits_bytes", "max_lora_bytes", "prompt_lookup_tokens"):
            self._check_count(name, minimum=0)
        timeout_s = self.stall_timeout_s
        if not isinstance(timeout_s, int | float) or not 2 <= timeout_s <= 1e6:
            raise ConfigError(f"stall_timeout_s must be from 2 to 1e6, got {timeout_s!r}")
        for name in ("gpu_memory_utilization", "cpu_memory_utilization"):
            share = getattr(self, name)
            if not isinstance(share, int | float) or not 0 < share <= 1:
                raise ConfigError(f"{name} must be above 0 and at most 1, got {share!r}")
        self._check_offloading()

    def _check_offloading(self) -> None:
        size = self.kv_offloading_size
        if size is None:
            return
        if isinstance(size, bool) or not isinstance(size, int | float) or not 0 <= size <= 2**20:
            raise ConfigError(f"kv_offloading_size must be from 0 to {2**20} GiB, got {size!r}")
        if size and not self.enable_prefix_caching:
            raise ConfigError("kv_offloading_size needs enable_prefix_caching")

    def _normalize_flag(self, name: str, default: object) -> None:
        """Python would take the text "false" for true. As in vLLM, None means the default."""
        value = getattr(self, name)
        if value not in (True, False, None):
            raise ConfigError(f"{name} must be true or false, got {value!r}")
        setattr(self, name, default if value is None else bool(value))

    def _check_choice(self, name: str, choices: tuple[str, ...]) -> None:
        value = getattr(self, name)
        if value not in choices:
            raise ConfigError(f"{name} {value!r} is not supported; use one of {', '.join(choices)}")

    def _check_count(self, name: str, minimum: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
            raise ConfigError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def unknown_option_message(name: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
    return f"option {name!r} is not supported{hint}"
