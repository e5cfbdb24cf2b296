#!lua flags=allow-oom
-- Writes keys, bans and drains, unless someone else has since the caller read them.
-- KEYS: meta, keys, bans, drained, and the channel for announcing the change.
-- ARGV: the caller's format, the revision that it read, JSON {keys, bans: field -> value; lifted: list of clients;
--   drained, resumed: lists of backends}.
-- Returns 'done', 'stale' or 'format'.
local meta, keys, bans, drained, channel = unpack(KEYS)
local format, seen, change = ARGV[1], tonumber(ARGV[2]), cjson.decode(ARGV[3])

if (redis.call('HGET', meta, 'format') or format) ~= format then return 'format' end
if tonumber(redis.call('HGET', meta, 'revision') or 0) ~= seen then return 'stale' end

for digest, record in pairs(change.keys) do redis.call('HSET', keys, digest, record) end
for client, record in pairs(change.bans) do redis.call('HSET', bans, client, record) end
for _, client in ipairs(change.lifted) do redis.call('HDEL', bans, client) end
for _, backend in ipairs(change.drained) do redis.call('SADD', drained, backend) end
for _, backend in ipairs(change.resumed) do redis.call('SREM', drained, backend) end

-- From the clock, so that a Redis which lost data does not hand out the same revision twice.
local now = redis.call('TIME')
local revision = string.format('%.0f', math.max(seen + 1, now[1] * 1000000 + now[2]))
redis.call('HSET', meta, 'format', format, 'revision', revision)
redis.call('HSETNX', meta, 'origin', revision)
redis.pcall('PUBLISH', channel, '')  -- where the user may not publish, the fronts' poll finds it
return 'done'
