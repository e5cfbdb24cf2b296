#!lua flags=no-writes
-- Counts the live processes, and the jobs that wait for each model.
-- Returns {processes, a model and its waiting jobs for each that has any}.
--include base

return {call('ZRANGE', K.leases, now(), '+inf', 'BYSCORE'), call('HGETALL', K.waiting_for)}
