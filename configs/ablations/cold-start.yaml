# InfoAgent: GRPO with no SFT before it.
out: runs/cold-start
study:
  recipe: qwen3-14b
  seeds: [0, 1, 2]
  arms:
    # The filter would keep next to nothing.
    no-cold-start: {sft.enabled: false, filter.enabled: false}
