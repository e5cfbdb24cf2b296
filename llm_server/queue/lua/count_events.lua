#!lua flags=no-writes
-- ARGV: ids of background responses.
-- Returns how many runs of events each has.
local lengths = {}
for index, id in ipairs(ARGV) do lengths[index] = redis.call('LLEN', K.response_events .. id) end
return lengths
