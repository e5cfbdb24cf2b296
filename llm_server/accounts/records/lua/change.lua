#!lua flags=allow-oom
-- Writes keys, bans, groups, members and drains, unless someone else has since the caller read them.
-- KEYS: the common three, drained, the channel for announcing the change, then the hashes.
-- ARGV: the caller's format, the revision that it read, JSON {hashes: for each {changed: field -> value; removed: list
--   of fields}; drained, resumed: lists of backends}.
-- Returns 'done', 'stale', 'older' or 'newer'.
--include common
local drained, channel = KEYS[4], KEYS[5]
local seen, change = tonumber(ARGV[2]), cjson.decode(ARGV[3])

local refusal = wrong_format()
if refusal then return refusal end
if tonumber(call('HGET', meta, 'revision') or 0) ~= seen then return 'stale' end

for index, difference in ipairs(change.hashes) do
  for field, record in pairs(difference.changed) do call('HSET', KEYS[5 + index], field, record) end
  for _, field in ipairs(difference.removed) do call('HDEL', KEYS[5 + index], field) end
end
for _, backend in ipairs(change.drained) do call('SADD', drained, backend) end
for _, backend in ipairs(change.resumed) do call('SREM', drained, backend) end

local revision = number_after(seen)
call('HSET', meta, 'revision', revision)
call('HSETNX', meta, 'origin', revision)
redis.pcall('PUBLISH', channel, '')  -- where the user may not publish, the fronts' poll finds it
return 'done'
