"""Work on recorded sessions that sends no request: listing, replaying, reconciling and erasing."""
