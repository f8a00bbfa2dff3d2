"""What is kept of a call: tiers, sampling and redaction."""
