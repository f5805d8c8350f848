"""Readers and writers for corpora, questions and trajectories."""
