"""The DuckDB file and its tail: schema, rows, and the move from the one into the other."""
