"""Keeps a front in step with the records: keys and bans come in, usage goes out, and quotas follow."""
