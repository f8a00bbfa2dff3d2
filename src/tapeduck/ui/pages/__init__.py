"""One module a page. Each turns a `Visit` into a `View`, and may block."""
