"""The code that runs a model's forward pass."""
