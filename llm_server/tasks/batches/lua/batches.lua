#!lua flags=allow-oom
-- Writes entries for files and batches, all or none, unless one has changed since the caller read it.
-- KEYS: entries, expiry, unfinished, bytes.
-- ARGV: JSON {changes: [{id, old, new, client, growth, lists, expires, unfinished}], client_room, total_room}.
--   An `old` or `new` of '' means no entry. The rooms are in bytes, and may be left out.
-- Returns 'done', 'stale', 'client_room' or 'total_room'.
local entries, expiry, unfinished, bytes = unpack(KEYS)
local asked = cjson.decode(ARGV[1])

local function exceeds(room, field, growth)
  return room and (tonumber(redis.call('HGET', bytes, field)) or 0) + growth > room
end

for _, change in ipairs(asked.changes) do
  if (redis.call('HGET', entries, change.id) or '') ~= change.old then return 'stale' end
  if exceeds(asked.client_room, change.client, change.growth) then return 'client_room' end
  if exceeds(asked.total_room, '*', change.growth) then return 'total_room' end
end

for _, change in ipairs(asked.changes) do
  if change.new == '' then
    redis.call('HDEL', entries, change.id)
    redis.call('ZREM', expiry, change.id)
    for _, list in ipairs(change.lists) do redis.call('ZREM', list, change.id) end
  else
    redis.call('HSET', entries, change.id, change.new)
    redis.call('ZADD', expiry, change.expires, change.id)
    for _, list in ipairs(change.lists) do redis.call('ZADD', list, 0, change.id) end
  end
  redis.call(change.unfinished and 'SADD' or 'SREM', unfinished, change.id)
  for _, field in ipairs({change.client, '*'}) do
    if redis.call('HINCRBY', bytes, field, string.format('%.0f', change.growth)) <= 0 then
      redis.call('HDEL', bytes, field)
    end
  end
end
return 'done'
