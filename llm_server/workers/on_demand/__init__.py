"""Starts and stops engines, and loads and unloads their models, as the scheduler orders."""
