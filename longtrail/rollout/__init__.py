"""Policies, the episode loop and the scheduler."""
