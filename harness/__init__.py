"""What tests and benchmarks share: tiny models, forked ranks, whole jobs, oracles and meters. Not installed."""
