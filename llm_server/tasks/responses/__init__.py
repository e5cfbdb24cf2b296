"""The routes of the Responses API, and the responses that are kept or run in the background."""
