"""Samples, packing, losses, the learner and the two training loops."""
