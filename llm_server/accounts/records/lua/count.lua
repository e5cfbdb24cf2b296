#!lua flags=allow-oom
-- Adds a front's batch of usage, once however often it is sent. A batch with no number (from a backup) raises
-- each count to its own instead, which is as safe to repeat.
-- KEYS: the common three, users, the writer's last batch number.
-- ARGV: the caller's format, the batch's number or '', the batch as JSON.
-- Returns 'done', 'older' or 'newer'.
--include common
--include usage
local users, writer, number = KEYS[4], KEYS[5], tonumber(ARGV[2])
local WRITER_SECONDS = 7 * 86400

local refusal = wrong_format()
if refusal then return refusal end
if number then
  if tonumber(call('GET', writer) or 0) >= number then return 'done' end
  call('SET', writer, ARGV[2], 'EX', WRITER_SECONDS)
end
count_usage(users, cjson.decode(ARGV[3]), number ~= nil)
return 'done'
