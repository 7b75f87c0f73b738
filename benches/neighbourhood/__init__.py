"""The modules of `benches/neighbours`."""
