"""Pages, statistics and metrics."""
