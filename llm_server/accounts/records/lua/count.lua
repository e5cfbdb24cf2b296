#!lua flags=allow-oom
-- Adds a front's batch of usage, once however often it is sent. A batch with no number (from a backup) raises
-- each count to its own instead, which is as safe to repeat.
-- KEYS: the common three, users, the writer's last batch number.
-- ARGV: the caller's format, the batch's number or '', JSON {usage, spent, users: id -> record, notes: meta field
--   -> value}, where usage is a list of {day, hash, month, totals, rows: list of [field, its field in totals, text]},
--   and spent of {hash, touched, counts: account -> text}.
-- Returns 'done', 'older' or 'newer'.
--include common
local users, writer = KEYS[4], KEYS[5]
local number, batch = tonumber(ARGV[2]), cjson.decode(ARGV[3])
local combine = number and add or math.max
local WRITER_SECONDS = 7 * 86400

local refusal = wrong_format()
if refusal then return refusal end
if number then
  if tonumber(call('GET', writer) or 0) >= number then return 'done' end
  call('SET', writer, ARGV[2], 'EX', WRITER_SECONDS)
end

local tick = number_after(tonumber(call('HGET', meta, 'tick') or 0))
call('HSET', meta, 'tick', tick)
for field, value in pairs(batch.notes) do call('HSET', meta, field, value) end
for id, record in pairs(batch.users) do call(number and 'HSET' or 'HSETNX', users, id, record) end

for _, usage in ipairs(batch.usage) do
  call('SADD', days, usage.day)
  for _, row in ipairs(usage.rows) do
    add_to_sums(usage, row[1], row[2], count(usage.hash, row[1], row[3], combine))
  end
end
for _, spent in ipairs(batch.spent) do
  for account, text in pairs(spent.counts) do
    count(spent.hash, account, text, combine)
    call('ZADD', spent.touched, tick, account)
  end
  call('PERSIST', spent.hash)  -- 0.2.0 stored these with an expiry, which lets Redis evict them
  call('PERSIST', spent.touched)
end
return 'done'
