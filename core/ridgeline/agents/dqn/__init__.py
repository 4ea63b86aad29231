"""Deep Q-learning, which trains the teachers that behaviour cloning learns from."""
