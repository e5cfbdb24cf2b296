"""Answers "do I need another GPU?" by replaying the history through the real scheduler. It begins at `make_plan`."""
