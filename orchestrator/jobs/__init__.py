"""Jobs: prompts that wait in the record until a worker runs them, under one ceiling."""
