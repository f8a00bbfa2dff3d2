"""How calls, conversations, findings and reports are shown on a terminal or written as a file."""
