#!lua flags=no-writes
-- Reads some jobs.
-- ARGV: their ids.
-- Returns {now, {its record, where it runs or else empty} for each that still exists}.
--include base

local jobs = {}
for _, id in ipairs(ARGV) do
  local record = call('HGET', K.jobs, id)
  jobs[#jobs + 1] = record and {record, call('HGET', K.running, id) or ''} or nil
end
return {now(), jobs}
