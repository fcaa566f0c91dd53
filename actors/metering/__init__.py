"""The metering actor: turns usage into signed projections."""
