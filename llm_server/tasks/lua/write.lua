#!lua flags=allow-oom
-- Writes entries with the usage of their results, all or none, unless one has changed since the caller read it.
-- KEYS: the common three, users, entries, expiry, unfinished, and the start of the name of the set of those that need an entry.
-- ARGV: the caller's format, '', JSON {changes: [{id, client, unfinished, old, new}], and perhaps usage, client_room
--   and total_room}.
--   `old` and `new` are {json, book, bytes, needs, listed: [[sorted set, score, member]]}, or are left out.
-- Returns 'done', 'stale', 'needed', 'client_room', 'total_room', 'older' or 'newer'.
--include common
--include usage
local users, entries, expiry, unfinished, needed_by = unpack(KEYS, 4)
local asked, added = cjson.decode(ARGV[3]), {}

for _, change in ipairs(asked.changes) do
  local old, new = change.old, change.new
  if call('HGET', entries, change.id) ~= (old and old.json or false) then return 'stale' end
  if not new and call('EXISTS', needed_by .. change.id) == 1 then return 'needed' end
  for _, need in ipairs(new and new.needs or {}) do
    if not added[need] and call('HEXISTS', entries, need) == 0 then return 'stale' end
  end
  for _, room in ipairs({{'client_room', change.client}, {'total_room', '*'}}) do
    local taken = asked[room[1]] and (tonumber(call('HGET', new.book, room[2])) or 0) - (old and old.bytes or 0)
    if taken and taken + new.bytes > asked[room[1]] then return room[1] end
  end
  added[change.id] = true
end

if asked.usage then
  local refusal = wrong_format()
  if refusal then return refusal end
  count_usage(users, asked.usage, true)
end

local function take_room(book, client, growth)
  for _, field in ipairs({client, '*'}) do
    local taken = call('HINCRBY', book, field, string.format('%.0f', growth))
    if taken > 0 then
      call('ZADD', book .. ':ranked', taken, field)
    else
      call('HDEL', book, field)
      call('ZREM', book .. ':ranked', field)
    end
  end
end

for _, change in ipairs(asked.changes) do
  local id, old, new = change.id, change.old, change.new
  if old then
    call('HDEL', entries, id)
    take_room(old.book, change.client, -old.bytes)
    for _, row in ipairs(old.listed) do call('ZREM', row[1], row[3]) end
    for _, need in ipairs(old.needs) do
      call('SREM', needed_by .. need, id)
      if call('EXISTS', needed_by .. need) == 0 then call('ZADD', expiry, 0, need) end
    end
  end
  if new then
    call('HSET', entries, id, new.json)
    take_room(new.book, change.client, new.bytes)
    for _, row in ipairs(new.listed) do call('ZADD', unpack(row)) end
    for _, need in ipairs(new.needs) do
      call('SADD', needed_by .. need, id)
      call('ZREM', expiry, need)
    end
  end
  call(change.unfinished and 'SADD' or 'SREM', unfinished, id)
end
return 'done'
