"""An OpenAI-compatible proxy that records every call to DuckDB, and replays them on other models.

Importing this package loads nothing heavy, so an app can use `headers` freely.
"""

from tapeduck.app import git_commit, headers

__all__ = ["git_commit", "headers"]
