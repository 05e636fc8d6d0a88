"""TensorRT-LLM's tensors over KServe's gRPC protocol, to `Request` and from `Delta`."""
