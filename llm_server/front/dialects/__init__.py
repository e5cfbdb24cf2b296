"""The protocols that clients speak. Each translates to and from the OpenAI form, and offers a blueprint."""
