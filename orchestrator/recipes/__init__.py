"""An agent's settings as data, from which another process can build the agent again."""
