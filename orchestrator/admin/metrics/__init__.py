"""What a service counts, and its page for Prometheus."""
