# SmolLM2-135M-Instruct through every stage on two CPU cores.
out: runs/quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct

# Short episodes: a short prompt, no reasoning and one result a search.
agent:
  system_prompt: Search, then answer.
  describe_tools: false
  context_tokens: 512
  turn_tokens: 48
  max_turns: 5
policy:
  backend: local
search:
  results: 1
teach:
  reasoning: false

synth:
  count: 600
  sft_share: 0.2
  eval_share: 0.6
# The cold start is small on purpose: it teaches the format and leaves GRPO something to learn.
sft:
  batch_size: 8
  epochs: 1
  learning_rate: 1.0e-4
  warmup_steps: 2
  max_tokens: 8192
grpo:
  batch_size: 8
  group_size: 6
  max_steps: 28
  learning_rate: 2.0e-5
  warmup_steps: 0
  max_staleness: 1
learner:
  row_tokens: 8192
eval:
  questions: 120
  runs: 1
  temperature: 0
