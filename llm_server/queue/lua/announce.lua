#!lua flags=allow-oom
-- Stores an item of news for every front, and wakes them.
-- ARGV: the item.
--include base

local MOST_ITEMS, KEPT_SECONDS = 1000, 60

call('XADD', K.news, 'MAXLEN', MOST_ITEMS, '*', now(), ARGV[1])
call('EXPIRE', K.news, KEPT_SECONDS)
redis.pcall('PUBLISH', K.news, '')  -- where the user may not publish, the fronts' poll finds it
