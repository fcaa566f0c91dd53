"""Work on recorded sessions that sends no request: replaying, reconciling, deciding and erasing."""
