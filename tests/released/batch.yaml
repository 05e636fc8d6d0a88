version: 1
input: s3://bucket/questions/*.csv
output: answers
format: parquet
encoding: cp1252
overwrite: true
model: example/chat-model
served_model_name: chat
task: generate
column: question
chat: true
replicas: 2
cpus_per_replica: 3

sampling:
  n: 2
  seed: 11
  max_tokens: 40
  min_tokens: 2
  temperature: "0,7" # a decimal comma
  top_k: 50
  top_p: 0.9
  min_p: 0.01
  repetition_penalty: 1.1
  frequency_penalty: 0.2
  presence_penalty: 0.3
  logit_bias: { 5: -2.5 }
  bad_words: [never]
  stop: END
  stop_token_ids: [3, 4]
  include_stop_str_in_output: true
  skip_special_tokens: false
  logprobs: 2
  prompt_logprobs: 0
  logprobs_mode: processed_logprobs
  truncate_prompt_tokens: 500

engine:
  tokenizer: example/tokenizer
  revision: v2
  dtype: bfloat16
  max_model_len: 1024
  max_num_seqs: 32
  generation_config: none
  seed: 5
