# A study of two arms on the smoke recipe. It checks an installation; its model is too weak to show anything.
out: runs/smoke-ablation
study:
  recipe: smoke
  arms:
    no-recall: {reward.recall_weight: 0}
