-- Stores usage, for the scripts that include it after common.lua.

-- Adds `given` to what is stored, or else only what that lacks of it. Returns what it added.
local function count(hash, field, given, adds)
  local stored = numbers(call('HGET', hash, field))
  if not adds and stored[1] then
    local last = #given
    for index = 1, last do given[index] = given[index] - (stored[index] or 0) end
    for index = 1, last - 2 do given[index] = math.max(given[index], 0) end
    if given[last - 1] * UNIT + given[last] < 0 then given[last - 1], given[last] = 0, 0 end
  end
  write(hash, field, sum(stored, given))
  return given
end

-- `batch` is {usage, spent, users: id -> record, notes: meta field -> value}, where usage is a list of {day, hash, month,
-- totals, rows: list of [field, its field in totals, counts]}, and spent of {hash, touched, counts: field -> counts}.
local function count_usage(users, batch, adds)
  local tick = number_after(tonumber(call('HGET', meta, 'tick') or 0))
  call('HSET', meta, 'tick', tick)
  for field, value in pairs(batch.notes) do call('HSET', meta, field, value) end
  for id, record in pairs(batch.users) do call(adds and 'HSET' or 'HSETNX', users, id, record) end

  for _, usage in ipairs(batch.usage) do
    call('SADD', days, usage.day)
    for _, row in ipairs(usage.rows) do row[3] = count(usage.hash, row[1], row[3], adds) end
    add_to_sums(usage, usage.rows)
  end
  for _, spent in ipairs(batch.spent) do
    for field, counts in pairs(spent.counts) do
      count(spent.hash, field, counts, adds)
      call('ZADD', spent.touched, tick, field)
    end
    call('PERSIST', spent.hash)  -- 0.2.0 stored these with an expiry, which lets Redis evict them
    call('PERSIST', spent.touched)
  end
end
