"""Signing in, and the page on which people look after their own keys."""
