"""A seeded simulator: the real actors on a virtual clock, among faults, audited against a provider's own invoice."""
