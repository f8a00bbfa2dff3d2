"""The commands. Each is thin, and imports what is heavy only when it runs."""
