GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
FLAN_T5 = "google/flan-t5-small"

CAT = "The cat sat on the mat"
HOUSE = "translate English to German: The house is wonderful."
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
