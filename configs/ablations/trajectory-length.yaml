# InfoAgent: a cold start of short trajectories or long ones, against both, for as many steps.
out: runs/trajectory-length
study:
  recipe: qwen3-14b
  seeds: [0, 1, 2]
  arms:
    # Ten tool calls and an answer take 11 turns.
    short: {sft.turns: [1, 10]}
    long: {sft.turns: [11, 1000]}
sft:
  max_steps: 200
