"""HTTP headers, in the order and spelling in which they were sent."""

Headers = tuple[tuple[str, str], ...]


def header(headers: Headers, name: str) -> str | None:
    """The first value of the header with this lower-case name."""
    for key, value in headers:
        if len(key) == len(name) and key.lower() == name:
            return value
    return None
