"""Whether allowances stay open, and ceilings close, when the provider fails and a worker is killed."""
