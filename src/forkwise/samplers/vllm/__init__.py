"""Rollouts from stock vLLM servers."""
