"""The routes. Each dialect translates to and from the OpenAI form. Those of durable work are in `tasks`."""
