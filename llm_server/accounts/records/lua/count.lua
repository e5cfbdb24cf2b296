#!lua flags=allow-oom
-- Adds a front's batch of usage, once however often it is sent. A batch with no number (from a backup) raises
-- each count to its own instead, which is as safe to repeat.
-- KEYS: the common three, users, the writer's last batch number.
-- ARGV: the caller's format, the batch's number or '', JSON {usage, spent, users: id -> record, notes: meta field
--   -> value}, where usage is a list of {day, hash, month, totals, rows: list of [field, its field in totals, counts]},
--   and spent of {hash, touched, counts: field -> counts}.
-- Returns 'done', 'older' or 'newer'.
--include common
local users, writer = KEYS[4], KEYS[5]
local number, batch = tonumber(ARGV[2]), cjson.decode(ARGV[3])
local WRITER_SECONDS = 7 * 86400

-- Adds `given` to what is stored, or what that lacks of it. Returns what it added.
local function count(hash, field, given)
  local stored = numbers(call('HGET', hash, field))
  if not number and stored[1] then
    local last = #given
    for index = 1, last do given[index] = given[index] - (stored[index] or 0) end
    for index = 1, last - 2 do given[index] = math.max(given[index], 0) end
    if given[last - 1] * UNIT + given[last] < 0 then given[last - 1], given[last] = 0, 0 end
  end
  write(hash, field, sum(stored, given))
  return given
end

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
  for _, row in ipairs(usage.rows) do row[3] = count(usage.hash, row[1], row[3]) end
  add_to_sums(usage, usage.rows)
end
for _, spent in ipairs(batch.spent) do
  for field, counts in pairs(spent.counts) do
    count(spent.hash, field, counts)
    call('ZADD', spent.touched, tick, field)
  end
  call('PERSIST', spent.hash)  -- 0.2.0 stored these with an expiry, which lets Redis evict them
  call('PERSIST', spent.touched)
end
return 'done'
