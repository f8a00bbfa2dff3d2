"""Finding the call that a request continues, and the index that remembers earlier calls."""
