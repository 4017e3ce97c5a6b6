"""Converts a TRL, open-r1 or verl job into settings, by the table in config/foreign_names.py."""
