"""The server's side of each protocol: a module that reads a request, streams a reply and words an error."""
