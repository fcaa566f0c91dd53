"""Run LLM agents, many at once, under a dollar ceiling that holds."""
