"""The web page: a read-only view of a live archive."""
