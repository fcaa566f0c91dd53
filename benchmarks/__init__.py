"""Speed, memory and safety, measured beside other libraries. Run `python -m benchmarks --help` in a clone."""
