"""The kernel: four actors and the pure functions that they run. It has no network, database, file, key or price."""
