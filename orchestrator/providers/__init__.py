"""The `Provider` port: four wire protocols over one transport."""
