# AREX: context updates and the outer loop, each on and off.
out: runs/quickstart-research-loop
study:
  recipe: [quickstart, quickstart-short, research]
  seeds: [0, 1, 2]
  grid:
    research.context_updates: [true, false]
    research.outer_loop: [true, false]
# The loop's calls are longer than a search.
agent:
  context_tokens: 1200
  turn_tokens: 384
  max_turns: 10
research:
  # Early, or these short episodes would never update their context.
  update_at: 0.3
  max_rounds: 2
  max_turns: 16
