"""TGI's errors, with the statuses that other engines would give. In a stream, every one of them says 422."""

from llm_server.protocol.errors import ApiError


def read(error: ApiError) -> ApiError:
    if error.message.startswith("Model is overloaded"):
        return ApiError(429, error.message, "backend_overloaded")
    if error.status == 424 or error.message.startswith(("Request failed during generation", "Incomplete generation")):
        return ApiError(500, error.message, "backend_error")  # a shard has failed, and its health says for how long
    if error.message.startswith(("Input validation error", "Template error", "Tool error")):
        return ApiError(422, error.message, error.code, original=error.original)
    return error
