"""gunicorn's worker, and the Flask glue that every route shares: the request context, guards and responses."""
