"""Estimates the memory that a job needs, and fits the job to its device. Sizes are in bytes."""
