"""Jobs and their items in the record."""
