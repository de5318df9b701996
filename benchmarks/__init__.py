"""Times shardwise beside its peers. Run `python -m benchmarks`; see docs/benchmarks.md."""
