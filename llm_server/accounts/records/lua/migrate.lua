#!lua flags=allow-oom
-- Begins the migration from format 1, or adds one of its days to its month and its totals. Each happens only once.
-- KEYS: the common three.
-- ARGV: the caller's format, '', JSON {} or {day, hash, month, totals, rows: list of [field, its field in totals]}.
-- Returns 'done' or 'newer'.
--include common
local usage = cjson.decode(ARGV[3])

if call('HGET', meta, 'format') == '1' then  -- from here on, a release that knows only format 1 refuses the records
  call('SUNIONSTORE', unsummed, days)
  call('HSET', meta, 'format', ARGV[1])
end
if wrong_format() == 'newer' then return 'newer' end

if usage.day and call('SREM', unsummed, usage.day) == 1 then
  for _, row in ipairs(usage.rows) do add_to_sums(usage, row[1], row[2], call('HGET', usage.hash, row[1])) end
end
return 'done'
