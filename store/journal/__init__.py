"""The append-only log that every writer owns, and the archiver reads."""
