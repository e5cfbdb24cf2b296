"""Ollama's API, to and from the inside form."""
