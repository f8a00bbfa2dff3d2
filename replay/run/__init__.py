"""A whole run: choosing its calls, replaying each on every model, and keeping the results."""
