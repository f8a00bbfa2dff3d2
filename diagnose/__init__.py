"""Linking calls into conversations, and finding faults in how their histories were assembled."""
