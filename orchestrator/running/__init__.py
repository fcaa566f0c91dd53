"""What runs sessions behind the public names: the engine, a session's seat and journal, and the parts of a run."""
