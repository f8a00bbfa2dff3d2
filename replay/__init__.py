"""Sending archived requests to a model again, and diagnosing what was sent."""
