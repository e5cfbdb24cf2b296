"""The proxy as a FastChat controller and worker."""
