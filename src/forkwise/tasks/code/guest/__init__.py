"""What runs inside a sandbox, where this folder is a top-level package beside the standard library.

Each program pays for these modules' imports, so they have few. `json`, `os` and `signal` together take
longer to import than Python takes to start.
"""

READY = b"+"
