"""The daemon: it owns backends, checks their health, and runs the jobs that the queue gives them."""
