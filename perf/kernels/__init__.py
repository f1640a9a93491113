"""The kernels' benchmarks, and the report on their instructions."""
