#!lua flags=no-writes
-- Returns how many daemons of 0.1.0 hold a lease.
--include base

local count = 0
for _, process in ipairs(call('ZRANGEBYSCORE', K.earlier_leases, wall_clock(), '+inf')) do
  if string.match(process, '^daemon') then count = count + 1 end
end
return count
