#!lua flags=allow-oom
-- Takes or renews the lease on each task that nobody else holds.
-- ARGV: the holder, the lease in ms (0 gives it back), then the tasks.
-- Returns the tasks that were the holder's to have.
local holder, lease_ms, held = ARGV[1], tonumber(ARGV[2]), {}

for index = 3, #ARGV do
  local key = K.task_lease .. ARGV[index]
  if (redis.call('GET', key) or holder) == holder then
    if lease_ms > 0 then redis.call('SET', key, holder, 'PX', lease_ms) else redis.call('DEL', key) end
    held[#held + 1] = ARGV[index]
  end
end
return held
