"""What the adapters share that translate to an engine's own protocol."""
