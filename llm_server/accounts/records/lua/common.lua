-- What every script of the records begins with. KEYS start with meta, days and unsummed, and ARGV with the format.
local call = redis.call
local meta, days, unsummed = KEYS[1], KEYS[2], KEYS[3]

-- Why the caller may not write, if so. Empty records take the caller's format.
local function wrong_format()
  call('HSETNX', meta, 'format', ARGV[1])
  local found = call('HGET', meta, 'format')
  if (tonumber(found) or math.huge) > tonumber(ARGV[1]) then return 'newer' end
  if found ~= ARGV[1] or call('EXISTS', unsummed) == 1 then return 'older' end
end

-- Counts are stored as numbers with spaces between. The last two are a cost, as whole units and trillionths, since one
-- of Lua's numbers could not hold it exactly. Earlier formats have fewer counts, and no cost.
local UNIT = 1e12

local function numbers(text)
  local counts = {}
  for word in (text or ''):gmatch('%d+') do counts[#counts + 1] = tonumber(word) end
  return counts
end

local function sum(counts, more)
  local last = #more
  for index = 1, last do counts[index] = (counts[index] or 0) + more[index] end
  local carry = math.floor(counts[last] / UNIT)
  counts[last - 1], counts[last] = counts[last - 1] + carry, counts[last] - carry * UNIT
  return counts
end

local function write(hash, field, counts)
  call('HSET', hash, field, string.format(string.rep('%.0f ', #counts - 1) .. '%.0f', unpack(counts)))
end

local function add(hash, field, more)
  write(hash, field, sum(numbers(call('HGET', hash, field)), more))
end

-- Adds to a day's rows in its month and in its totals. Each of `rows` is {field, its field in totals, counts}.
local function add_to_sums(usage, rows)
  local totals = {}
  for _, row in ipairs(rows) do
    add(usage.month, row[1], row[3])
    totals[row[2]] = sum(totals[row[2]] or {}, row[3])
  end
  for field, counts in pairs(totals) do add(usage.totals, field, counts) end
end

-- From the clock, so that a Redis which lost data does not hand out the same number twice.
local function number_after(last)
  local now = call('TIME')
  return string.format('%.0f', math.max(last + 1, now[1] * 1000000 + now[2]))
end
