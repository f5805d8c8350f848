"""Ablations, the hypothesis tree and the held-out gate."""
