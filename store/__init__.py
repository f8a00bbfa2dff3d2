"""Records, wire decoding, the journal and the DuckDB archive."""
