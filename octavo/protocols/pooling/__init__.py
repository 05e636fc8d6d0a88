"""OpenAI's embeddings, and vLLM's routes that classify, pool, score and rerank."""
