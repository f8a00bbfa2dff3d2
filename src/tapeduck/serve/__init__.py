"""`tapeduck serve`: the proxy workers and the archiver, as a family of processes."""
