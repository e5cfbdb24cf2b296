"""Anthropic's Messages API, to and from the inside form."""
