"""What fronts, daemons and the bundled engine all speak: the inner request, errors, usage and framing. No I/O."""
