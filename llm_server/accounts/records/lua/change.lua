#!lua flags=allow-oom
-- Writes edits to the records with their entries in the audit trail, unless someone else has since the caller read them.
-- KEYS: the common three, the audit trail; and with edits, the log, drained and the channel for announcing the change.
-- ARGV: the caller's format, the revision that it read or '', JSON {entries: list of [id, entry]; most_entries;
--   edits: list of [revision, the table's key, id, record or '' to remove it]; most_logged;
--   allowance, if any: {key, most, seconds}, which counts the entries}.
-- Returns 'done', 'stale' (also where the allowance is used up), 'older' or 'newer'.
--include common
local audit, log, drained, channel = KEYS[4], KEYS[5], KEYS[6], KEYS[7]
local seen, change = tonumber(ARGV[2]), cjson.decode(ARGV[3])
local allowance = change.allowance

local refusal = wrong_format()
if refusal then return refusal end
if seen and tonumber(call('HGET', meta, 'revision') or 0) ~= seen then return 'stale' end
if allowance then
  if tonumber(call('GET', allowance.key) or 0) + #change.entries > allowance.most then return 'stale' end
  call('INCRBY', allowance.key, #change.entries)
  call('EXPIRE', allowance.key, allowance.seconds)
end

for _, entry in ipairs(change.entries) do call('ZADD', audit, entry[1], entry[2]) end
call('ZREMRANGEBYRANK', audit, 0, -change.most_entries - 1)
if not seen then return 'done' end

local revision
for _, edit in ipairs(change.edits) do
  local key, id, record = edit[2], edit[3], edit[4]
  revision = edit[1]
  if key == drained then call(record == '' and 'SREM' or 'SADD', key, id)
  elseif record == '' then call('HDEL', key, id)
  else call('HSET', key, id, record) end
  call('XADD', log, 'MAXLEN', change.most_logged, revision, key, cjson.encode({id, record}))
end
call('HSET', meta, 'revision', revision)
call('HSETNX', meta, 'origin', revision)
redis.pcall('PUBLISH', channel, '')  -- where the user may not publish, the fronts' poll finds it
return 'done'
