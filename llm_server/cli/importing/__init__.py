"""`llm-server import`: our config, made from LiteLLM's or llama-swap's."""
