"""Measures llm-server beside its peers. docs/performance.md gives the method."""
