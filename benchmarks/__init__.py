"""Speed as ratios to peers, each side run in turn in one go. The method is in docs/benchmarks.md."""
