#!lua flags=no-writes
-- Reads what has been used of some limits, for a new leader.
-- ARGV: their counters.
-- Returns JSON: counter -> what is used.
--include windows

local used = {}
for _, counter in ipairs(ARGV) do used[counter] = read_window(counter) end
return cjson.encode(used)
