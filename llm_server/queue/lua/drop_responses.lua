#!lua flags=allow-oom
-- Removes one response, or else some of those whose time is up.
-- ARGV: client and id, or nothing.
-- Returns whether more may be due.
--include responses

local AT_ONCE = 50
if #ARGV > 0 then
  drop_response(ARGV[1], ARGV[2])
  announce()
  return 0
end
local due = call('ZRANGEBYSCORE', K.response_expiry, '-inf', now(), 'LIMIT', 0, AT_ONCE)
for _, task in ipairs(due) do
  local id, client = string.match(task, '(%S+) (%S+)')
  drop_response(client, id)
end
return #due == AT_ONCE and 1 or 0
