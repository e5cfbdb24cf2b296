"""Starts and stops engines as requests want them, and has models take turns where there is no room for all."""
