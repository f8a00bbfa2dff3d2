"""Answering an app from recordings, with no model."""
