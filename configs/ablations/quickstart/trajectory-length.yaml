# InfoAgent: a cold start of short trajectories or long ones, against both, for as many steps.
out: runs/quickstart-trajectory-length
study:
  recipe: [quickstart, quickstart-short]
  seeds: [0, 1, 2]
  arms:
    short: {sft.turns: [1, 2]}
    long: {sft.turns: [3, 1000]}
sft:
  max_steps: 15
