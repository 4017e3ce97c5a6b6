"""The jobs that Python and the command both offer."""
