"""The chat page and the admin page."""
