#!lua flags=allow-oom
-- Writes keys and bans, unless someone else has since the caller read them.
-- KEYS: meta, keys, bans.
-- ARGV: the caller's format, the revision that it read, JSON {keys, bans: field -> value; lifted: list of clients}.
-- Returns 'done', 'stale' or 'format'.
local meta, keys, bans = KEYS[1], KEYS[2], KEYS[3]
local format, seen, change = ARGV[1], tonumber(ARGV[2]), cjson.decode(ARGV[3])

if (redis.call('HGET', meta, 'format') or format) ~= format then return 'format' end
if tonumber(redis.call('HGET', meta, 'revision') or 0) ~= seen then return 'stale' end

for digest, record in pairs(change.keys) do redis.call('HSET', keys, digest, record) end
for client, record in pairs(change.bans) do redis.call('HSET', bans, client, record) end
for _, client in ipairs(change.lifted) do redis.call('HDEL', bans, client) end

-- From the clock, so that a Redis which lost data does not hand out the same revision twice.
local now = redis.call('TIME')
local revision = string.format('%.0f', math.max(seen + 1, now[1] * 1000000 + now[2]))
redis.call('HSET', meta, 'format', format, 'revision', revision)
redis.call('HSETNX', meta, 'origin', revision)
return 'done'
