#!lua flags=allow-oom
-- Adds one day from format 1 to its month and to its totals, once however often it is run.
-- KEYS: the common three.
-- ARGV: the caller's format, the number of rows that it saw, JSON {day, hash, month, totals, rows: list of [field, its
--   field in totals]}.
-- Returns 'done', 'stale' or 'format'.
--include common
local seen, usage = tonumber(ARGV[2]), cjson.decode(ARGV[3])

if call('HLEN', usage.hash) ~= seen then return 'stale' end
if call('SREM', unsummed, usage.day) == 1 then
  for _, row in ipairs(usage.rows) do add_to_sums(usage, row[1], row[2], call('HGET', usage.hash, row[1])) end
end
return 'done'
