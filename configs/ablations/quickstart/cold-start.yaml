# InfoAgent: GRPO with no SFT before it.
out: runs/quickstart-cold-start
study:
  recipe: [quickstart, quickstart-short]
  seeds: [0, 1, 2]
  arms:
    # With no cold start, only the prompt can show the tools.
    no-cold-start: {sft.enabled: false, agent.describe_tools: true, agent.context_tokens: 1024}
