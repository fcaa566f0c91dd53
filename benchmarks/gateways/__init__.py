"""Our gateway beside other gateways that keep a budget."""
