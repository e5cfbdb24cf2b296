#!lua flags=no-writes
-- Counts the live processes, and the jobs that wait for each model.
-- Returns {processes, {model, jobs waiting} for each model that a backend lists}.
--include base

local waiting = {}
for index, model in ipairs(call('HKEYS', K.routes)) do waiting[index] = {model, call('ZCARD', K.waiting_for .. model)} end
return {call('ZRANGE', K.leases, now(), '+inf', 'BYSCORE'), waiting}
