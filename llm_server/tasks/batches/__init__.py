"""OpenAI's Files and Batches: many requests from one file, run in the slots that nobody else wants."""
