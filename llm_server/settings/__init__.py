"""The YAML file: its model, loading and reloading."""
