"""The operator's work, which sends no request: replaying, reconciling, deciding, erasing, keys and metrics."""
