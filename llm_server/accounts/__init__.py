"""Who is calling and on what terms: keys, groups, people, bans and limits."""
