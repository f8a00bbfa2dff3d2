"""Pure decoding of what crossed the wire: bytes in, records out, no I/O."""
