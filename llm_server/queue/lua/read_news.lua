#!lua flags=no-writes
-- Reads the news that follows an entry.
-- ARGV: that entry's id.
-- Returns {id, age in ms, item} for each.
--include base

local items = {}
for index, entry in ipairs(call('XRANGE', K.news, '(' .. ARGV[1], '+')) do
  items[index] = {entry[1], now() - entry[2][1], entry[2][2]}
end
return items
