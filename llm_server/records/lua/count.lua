#!lua flags=allow-oom
-- Adds a front's batch of usage, once however often it is sent. A batch with no number (from a backup) raises
-- each count to its own instead, which is as safe to repeat.
-- KEYS: meta, days, the writer's last batch number.
-- ARGV: the caller's format, the batch's number or '', JSON {usage, spent, notes: list of meta fields}, where
--   usage is a list of {day, hash, counts: field -> text}, and spent of {hash, touched, ends, counts: client -> text}.
-- Returns 'done' or 'format'.
local meta, days, writer = KEYS[1], KEYS[2], KEYS[3]
local format, number, batch = ARGV[1], tonumber(ARGV[2]), cjson.decode(ARGV[3])
local WRITER_SECONDS = 7 * 86400

if (redis.call('HGET', meta, 'format') or format) ~= format then return 'format' end
if number then
  if tonumber(redis.call('GET', writer) or 0) >= number then return 'done' end
  redis.call('SET', writer, ARGV[2], 'EX', WRITER_SECONDS)
end

local function count(hash, field, text)
  local next_stored, counts = (redis.call('HGET', hash, field) or ''):gmatch('%d+'), {}
  for word in text:gmatch('%d+') do
    local stored, given = tonumber(next_stored() or 0), tonumber(word)
    counts[#counts + 1] = string.format('%.0f', number and stored + given or math.max(stored, given))
  end
  redis.call('HSET', hash, field, table.concat(counts, ' '))
end

local now = redis.call('TIME')
local last_tick = tonumber(redis.call('HGET', meta, 'tick') or 0)
local tick = string.format('%.0f', math.max(last_tick + 1, now[1] * 1000000 + now[2]))
redis.call('HSET', meta, 'format', format, 'tick', tick)
for _, field in ipairs(batch.notes) do redis.call('HSET', meta, field, 1) end

for _, usage in ipairs(batch.usage) do
  redis.call('SADD', days, usage.day)
  for field, text in pairs(usage.counts) do count(usage.hash, field, text) end
end
for _, spent in ipairs(batch.spent) do
  for client, text in pairs(spent.counts) do
    count(spent.hash, client, text)
    redis.call('ZADD', spent.touched, tick, client)
  end
  redis.call('EXPIREAT', spent.hash, spent.ends)
  redis.call('EXPIREAT', spent.touched, spent.ends)
end
return 'done'
