"""Record types, config, chat rendering, models and metrics."""
