-- What every script of the records begins with. KEYS start with meta, days and unsummed, and ARGV with the format.
local call = redis.call
local meta, days, unsummed = KEYS[1], KEYS[2], KEYS[3]

-- Why the caller may not write, if so. Empty records take the caller's format.
local function wrong_format()
  call('HSETNX', meta, 'format', ARGV[1])
  local found = call('HGET', meta, 'format')
  if found ~= ARGV[1] and found ~= '1' then return 'newer' end
  if found == '1' or call('EXISTS', unsummed) == 1 then return 'older' end
end

-- Counts are stored as numbers with spaces between. `combine` makes each new one from the stored and the given one.
-- Returns how much they grew, in the same form.
local function count(hash, field, text, combine)
  local next_stored, counts, growth = (call('HGET', hash, field) or ''):gmatch('%d+'), {}, {}
  for word in text:gmatch('%d+') do
    local stored = tonumber(next_stored() or 0)
    local new = combine(stored, tonumber(word))
    counts[#counts + 1] = string.format('%.0f', new)
    growth[#growth + 1] = string.format('%.0f', new - stored)
  end
  call('HSET', hash, field, table.concat(counts, ' '))
  return table.concat(growth, ' ')
end

local function add(stored, given) return stored + given end

local function add_to_sums(usage, field, total_field, text)
  count(usage.month, field, text, add)
  count(usage.totals, total_field, text, add)
end

-- From the clock, so that a Redis which lost data does not hand out the same number twice.
local function number_after(last)
  local now = call('TIME')
  return string.format('%.0f', math.max(last + 1, now[1] * 1000000 + now[2]))
end
