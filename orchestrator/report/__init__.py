"""Where a session's money went, from a verified replay: as figures, and as a page."""
