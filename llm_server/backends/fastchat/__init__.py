"""FastChat's model workers."""
