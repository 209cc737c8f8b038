"""What the benchmarks share: jobs, limits, memory, data and tables."""
