"""The command line."""

from hubquant.cli.app import main

__all__ = ["main"]
