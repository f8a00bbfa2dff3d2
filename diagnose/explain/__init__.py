"""Answering questions about one conversation: its tree, the fate of a fact, the token budget."""
