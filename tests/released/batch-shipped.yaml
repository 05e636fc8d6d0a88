# A batch job. Run it with `octavo batch --config configs/batch.yaml`; flags override the file.
# Every key is described in docs/batch.md.

version: 1
input: prompts.jsonl
output: results.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat: true

sampling: # for the rows that do not say otherwise
  max_tokens: 128
  temperature: 0.7
  logprobs: 0

engine:
  seed: 0 # with a row's id, it seeds that row
