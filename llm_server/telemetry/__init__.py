"""What is kept of ended requests: the log line, usage, metrics and the history."""
