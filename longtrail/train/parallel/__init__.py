"""How the learner is spread over ranks."""
