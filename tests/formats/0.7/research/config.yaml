out: /tmp/longtrail-sample/research
model: /tmp/longtrail-sample/run/synth/tiny-random
seed: 0
corpus: null
columns: {}
precision: auto
patience_seconds: 30.0
agent:
  system_prompt: Search, then answer.
  describe_tools: false
  tools:
  - search
  - browse
  tool_names: {}
  context_tokens: 8000
  turn_tokens: 48
  max_turns: 4
  drop_results: false
  deadline_seconds: 3600.0
  retries: 2
policy:
  backend: local
  url: []
  llm:
    url: http://llm.invalid/v1
    model: researcher
    api_key_env: null
    concurrency: 32
    timeout_seconds: 600.0
    retries: 4
    options: {}
    input_price: null
    output_price: null
    max_cost: null
    max_calls: null
  concurrency: 64
  cache_gb: null
  replicas: null
  tensor_parallel: 1
  gpus: null
  host: null
  transfer: folder
  max_gap: null
  vllm_args: []
research:
  enabled: true
  context_updates: false
  outer_loop: true
  update_at: 0.75
  max_rounds: 5
  max_turns: 300
  max_tokens: 500000
  auditor: null
  threshold: 0.5
  dev_data: /tmp/longtrail-sample/dev.jsonl
  authority:
    gov: 1.0
    edu: 1.0
    wikipedia.org: 1.0
    reddit.com: 0.5
    quora.com: 0.5
    x.com: 0.5
    facebook.com: 0.5
    medium.com: 0.5
    zhihu.com: 0.5
    blogspot.com: 0.5
search:
  engine: serper
  results: 5
  candidates: 30
  named_page: true
  chunk_words: 96
  snippet_words: 60
  page_words: 1500
  locale: null
  timeout_seconds: 20.0
  retries: 3
  max_paid_calls: 10000
  allow_private: false
  block_benchmarks: true
  blocklist: []
  index: null
  cache: null
  cache_gb: 10.0
  cache_days: 30.0
  frozen: false
  serper:
    url: http://search.invalid
    per_second: null
    api_key_env: null
  brave:
    url: null
    per_second: null
    api_key_env: null
  searxng:
    url: null
    per_second: null
  search_r1:
    url: null
    per_second: null
  hybrid:
    engine: null
    per_second: 1.0
  service:
    url: null
    token_env: LONGTRAIL_TOOL_TOKEN
    max_pending: 512
  crawler:
    enabled: false
    user_agent: LongtrailBot/1.0
    concurrency: 256
    host_per_second: 4.0
    timeout_seconds: 15.0
    max_mb: 20.0
    max_redirects: 5
  bm25:
    enabled: true
    keep: 40
  embedder:
    enabled: true
    model: null
    url: null
    api_key_env: null
    keep: 8
    query_prefix: null
    passage_prefix: null
  reranker:
    enabled: true
    model: null
    url: null
    api_key_env: null
    keep: 3
  snippet:
    enabled: true
    llm: null
synth:
  enabled: true
  source: null
  count: 80
  difficulty: null
  max_hops: 2
  nodes: null
  depth: null
  branching: null
  sft_share: 0.3
  eval_share: 0.3
  exclude: []
  llm: null
teach:
  llm: null
  data: null
  tries: 4
  keep: 1
  max_turns: 100
  context_tokens: 32768
  reasoning: false
  ledger: true
  long_calls: 10
  short_share: null
  vet: false
learner:
  row_tokens: 16384
  activation_gb: 2.0
  compile: false
  lora_rank: 0
  lora_alpha: 32.0
  max_grad_norm: 1.0
parallel:
  strategy: fsdp2
  sequence: 1
  offload: false
  nodes: 1
  sft_ranks: null
  grpo_ranks: null
  tool_gpus: 0
plan:
  enforce: true
  gpus: null
  gpu_gb: 79.0
  tflops: null
sft:
  enabled: true
  data: null
  batch_size: 6
  epochs: 2
  max_steps: 100
  learning_rate: 0.003
  warmup_steps: 10
  max_tokens: 32768
  turns: null
  cache: null
  stages: null
filter:
  enabled: true
  tries: 4
  min_pass: 0.0
  max_pass: 1.0
grpo:
  enabled: true
  data: null
  batch_size: 8
  epochs: 5
  max_steps: 4
  learning_rate: 0.0001
  warmup_steps: 0
  group_size: 8
  temperature: 1.0
  objective: token
  clip: 0.2
  kl_weight: 0.0
  max_staleness: 2
  shuffle_rewards: false
reward:
  judge: null
  recall_weight: 0.5
  recall_judge: null
  function: null
key_steps:
  replay_weight: 0.5
  bonus: 0.1
  rules:
  - evidence
  - rejection
  - update
  random: false
eval:
  enabled: true
  data:
  - /tmp/longtrail-sample/questions.jsonl
  models:
  - endpoint
  questions: 24
  skip: 0
  runs: 1
  temperature: 0.0
  context_tokens: null
  judge:
    url: http://llm.invalid/v1
    model: judge
    api_key_env: null
    concurrency: 32
    timeout_seconds: 120.0
    retries: 4
    options:
      temperature: 0
  protocol: null
  prompts: {}
  every: 0
  dev_data: null
  dev_questions: 200
checkpoint:
  every: 20
  keep: 2
wandb:
  mode: disabled
  project: longtrail
  entity: null
  group: null
  samples_every: 10
  benchmark_text: false
format_version: 1
