version: 1
input: input.jsonl
output: output.jsonl
model: model
served_model_name: tiny

sampling:
  max_tokens: 10
  temperature: 0.8
  top_p: 0.95
  logprobs: 0
  stop: ["~"]

engine:
  device: cpu
  dtype: float32
  max_num_seqs: 1
  seed: 3
