"""Keys and usage: the only durable data."""
