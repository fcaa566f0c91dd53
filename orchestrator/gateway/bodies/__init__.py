"""What a request's body says about its cost, and the few changes that its bound needs."""
