#!lua flags=allow-oom
-- Gives a process its lease and its inbox. Earlier processes with its instance id are known to be gone: their leases end.
-- ARGV: the process (instance.number), the lease in ms, an epoch to use if Redis has none.
-- Returns the epoch.
--include base

local process = ARGV[1]
local instance = string.match(process, '^(.*%.)')
for _, other in ipairs(call('ZRANGE', K.leases, 0, -1)) do
  if string.sub(other, 1, #instance) == instance then call('ZADD', K.leases, 0, other) end
end
call('ZADD', K.leases, now() + ARGV[2], process)
call('XADD', K.inbox .. process, '*', M.cluster .. ' - 0', '')
call('SET', K.epoch, ARGV[3], 'NX')
return call('GET', K.epoch)
