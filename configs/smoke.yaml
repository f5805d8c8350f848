# Every stage on a tiny random model, with no download. It checks an installation; it learns little.
out: runs/smoke
model: tiny-random

agent:
  system_prompt: Search, then answer.
  describe_tools: false
  context_tokens: 1024
  turn_tokens: 48
  max_turns: 4
policy:
  backend: local
  concurrency: 64
search:
  results: 5
synth:
  count: 80
  max_hops: 2
  sft_share: 0.3
  eval_share: 0.3
teach:
  reasoning: false
sft:
  batch_size: 6
  max_steps: 100
  learning_rate: 3.0e-3
filter:
  # This model solves too few questions for the usual band.
  min_pass: 0
  max_pass: 1
grpo:
  batch_size: 8
  group_size: 8
  max_steps: 4
  learning_rate: 1.0e-4
  warmup_steps: 0
reward:
  # Pages that it finds by chance give GRPO something to train on.
  recall_weight: 0.5
key_steps:
  bonus: 0.1
eval:
  questions: 24
  runs: 1
  temperature: 0
