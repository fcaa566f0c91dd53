"""The record: one schema and one set of statements, over each database."""
