"""All live state in Redis."""
