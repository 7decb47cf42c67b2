"""What distlog costs. `python -m benchmarks` runs all of it; docs/benchmarks.md has the figures."""
