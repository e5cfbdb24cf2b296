"""The HTTP server under Flask: gunicorn's worker, client connections and websockets."""
