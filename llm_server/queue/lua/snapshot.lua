#!lua flags=no-writes
-- Reads the cluster.
-- Returns {now, jobs waiting, the leader's forecast, a description of each backend}.
--include backends

local backends = all_backends()
for index, backend in ipairs(backends) do backends[index] = describe(backend) end
return {now(), call('ZCARD', K.queue), call('GET', K.forecast) or '[{}, {}]', backends}
