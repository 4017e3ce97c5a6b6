"""Converters and adapters for other projects. Nothing that trains imports them: a config names them by strings."""
