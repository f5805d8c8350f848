# AREX: replay of key steps, against as many random steps, against none.
out: runs/key-steps
study:
  recipe: qwen3-14b
  seeds: [0, 1, 2]
  arms:
    random-steps: {key_steps.random: true}
    no-replay: {key_steps.replay_weight: 0}
