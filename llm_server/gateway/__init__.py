"""The life of one request, from its preparation to its outcome. Nothing here knows of Flask or sockets."""
