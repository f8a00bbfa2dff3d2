"""Looking after an archive: erasing, pruning, verifying and measuring it."""
