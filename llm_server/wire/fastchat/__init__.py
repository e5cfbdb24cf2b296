"""FastChat's requests, errors and conversation templates."""
