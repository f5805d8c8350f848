# AREX: a ratio and a mean for each step, against for each token.
out: runs/objective
study:
  recipe: qwen3-14b
  seeds: [0, 1, 2]
  grid:
    grpo.objective: [token, step]
