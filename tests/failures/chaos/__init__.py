"""A whole cluster under load and random faults, watched from outside. See CONTRIBUTING.md."""
