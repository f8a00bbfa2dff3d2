"""Comparing a new reply with the recorded one. Everything here is pure."""
