"""The Triton backend. Matrix products stay with cuBLAS, and top-k and top-p with torch's sort."""

from octavo.kernels.reference import ReferenceKernels
from octavo.kernels.triton import attention, lora, pointwise, sampling, scoring


class TritonKernels(ReferenceKernels):
    capturable = True

    store_kv = staticmethod(attention.store_kv)
    attention = staticmethod(attention.attention)
    add_lora = staticmethod(lora.add_lora)
    add_norm = staticmethod(pointwise.add_norm)
    rotate = staticmethod(pointwise.rotate)
    activate = staticmethod(pointwise.activate)
    survey = staticmethod(scoring.survey)
    gumbel_argmax = staticmethod(sampling.gumbel_argmax)
