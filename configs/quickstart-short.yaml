# An overlay for quickstart that its ablations start from: 8 steps of GRPO, on questions that no filter has chosen.
filter:
  enabled: false
grpo:
  max_steps: 8
