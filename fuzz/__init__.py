"""Fuzz targets for the parsers written here. A target is a check, which raises on a fault, and its seeds."""
