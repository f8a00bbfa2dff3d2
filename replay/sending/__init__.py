"""Getting one request to a model: where it goes, what it must not touch, and how it is adapted and paced."""
