# AREX: context updates and the outer loop, each on and off.
out: runs/research-loop
study:
  recipe: [qwen3-14b, research]
  seeds: [0, 1, 2]
  grid:
    research.context_updates: [true, false]
    research.outer_loop: [true, false]
