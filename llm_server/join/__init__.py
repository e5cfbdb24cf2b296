"""Engines that join by dialling out: the worker, the front that holds it, and the tunnel between them."""
