"""Each module but `rig` lists its benchmarks in `TARGETS`."""
