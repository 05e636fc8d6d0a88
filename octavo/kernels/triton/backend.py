"""The Triton backend. Matrix products stay with cuBLAS, and `top_tokens` with torch's selection."""

from octavo.kernels.reference import ReferenceKernels
from octavo.kernels.triton import attention, kv_cache, lora, pointwise, sampling, scoring


class TritonKernels(ReferenceKernels):
    capturable = True

    store_kv = staticmethod(kv_cache.store_kv)
    attention = staticmethod(attention.attention)
    add_lora = staticmethod(lora.add_lora)
    add_norm = staticmethod(pointwise.add_norm)
    norm_heads = staticmethod(pointwise.norm_heads)
    rotate = staticmethod(pointwise.rotate)
    activate = staticmethod(pointwise.activate)
    survey = staticmethod(scoring.survey)
    cutoffs = staticmethod(sampling.cutoffs)
    gumbel_argmax = staticmethod(sampling.gumbel_argmax)
