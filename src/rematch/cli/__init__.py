"""The `rematch` command. Nothing here imports torch before a command needs it."""

from rematch.cli.commands import main

__all__ = ["main"]
