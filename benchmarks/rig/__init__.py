"""What the benchmarks share: made-up traffic, a gateway, a load generator, and the relays under test."""
