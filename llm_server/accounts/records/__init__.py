"""The records: keys, groups, people, bans and usage, as Redis keeps them."""
