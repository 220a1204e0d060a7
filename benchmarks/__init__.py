"""Races qcc against its peers and the machine: `python -m benchmarks`."""
