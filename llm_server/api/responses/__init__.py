"""OpenAI's Responses API, to and from the inside form."""
