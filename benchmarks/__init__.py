"""The workload that isobit is measured and tested on, and the command that times it: `python -m benchmarks`."""
