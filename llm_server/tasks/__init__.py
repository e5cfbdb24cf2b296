"""Work that outlives a connection, with its routes: batches, and stored and background responses."""
