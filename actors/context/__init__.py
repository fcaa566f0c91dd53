"""The context actor: turns a history into a request, bounds its size, and says when to compact."""
