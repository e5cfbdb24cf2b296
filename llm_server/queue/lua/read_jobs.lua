#!lua flags=no-writes
-- Reads some jobs.
-- ARGV: their ids.
-- Returns {now, the JSON of each that still exists}.
--include base

local jobs = {}
for _, id in ipairs(ARGV) do jobs[#jobs + 1] = call('HGET', K.jobs, id) or nil end
return {now(), jobs}
