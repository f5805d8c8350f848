# AREX: a ratio and a mean for each step, against for each token.
out: runs/quickstart-objective
study:
  recipe: [quickstart, quickstart-short]
  seeds: [0, 1, 2]
  grid:
    grpo.objective: [token, step]
