"""One module for each command. Each imports what it needs only once it runs, so `--help` is quick."""
