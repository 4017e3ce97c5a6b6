"""Generation and reading at rollout time."""
