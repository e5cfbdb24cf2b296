"""What the dialects with typed content blocks share: building a chat request, and reading its reply in parts."""
