#!lua flags=no-writes
-- Reads what the fronts hold now, and the tokens of the last minute.
-- Returns {each live front's status, the recent periods' hashes, the ms that they cover}.
--include periods

local notes, periods = {}, {}
for _, process in ipairs(call('ZRANGE', K.leases, now(), '+inf', 'BYSCORE')) do
  notes[#notes + 1] = call('GET', K.stats_front .. process) or nil
end
for period = oldest(RECENT), current(RECENT) do
  periods[#periods + 1] = call('HGETALL', K.stats_recent .. period)
end
return {notes, periods, wall - oldest(RECENT) * RECENT.seconds * 1000}
