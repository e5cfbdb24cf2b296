"""A fair queue in front of self-hosted LLM engines."""
