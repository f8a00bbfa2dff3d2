"""From the journals to the tail: decoding calls, and the archiver that does it."""
