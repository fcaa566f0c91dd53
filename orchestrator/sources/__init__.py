"""The sources of a session's briefing: instructions, skills, memory and outlines."""
