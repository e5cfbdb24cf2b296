"""The Flask glue that every route shares: the request context, guards, responses and errors."""
