"""The web front: it owns each request from the client's socket to the last byte of the reply."""
