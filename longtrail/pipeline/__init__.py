"""The order of stages, their inputs and the services they need."""
