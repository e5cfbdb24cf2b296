#!lua flags=allow-oom
-- Begins the migration from an earlier format, or adds a day of format 1 to its month and its totals.
-- Each happens only once.
-- KEYS: the common three.
-- ARGV: the caller's format, '', JSON {} or {day, hash, month, totals, rows: list of [field, its field in totals]}.
-- Returns 'done' or 'newer'.
--include common
local usage = cjson.decode(ARGV[3])

if wrong_format() == 'newer' then return 'newer' end
if call('HGET', meta, 'format') == '1' then call('SUNIONSTORE', unsummed, days) end
call('HSET', meta, 'format', ARGV[1])  -- from here on, an earlier release refuses the records

if usage.day and call('SREM', unsummed, usage.day) == 1 then
  for _, row in ipairs(usage.rows) do row[3] = numbers(call('HGET', usage.hash, row[1])) end
  add_to_sums(usage, usage.rows)
end
return 'done'
