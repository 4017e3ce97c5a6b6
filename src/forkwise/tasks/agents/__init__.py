"""Tasks whose responses are episodes: turns of the model, and an environment's answers between them."""
