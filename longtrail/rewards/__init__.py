"""Correctness, entity recall, key steps and advantages."""
