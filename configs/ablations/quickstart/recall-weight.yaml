# InfoAgent: how much entity recall adds to the reward.
out: runs/quickstart-recall-weight
study:
  recipe: [quickstart, quickstart-short]
  seeds: [0, 1, 2]
  grid:
    reward.recall_weight: [0, 0.5, 0.9]
