#!lua flags=no-writes
-- Reads every model's totals at one moment.
-- Returns {model, hash} for each.

local totals = {}
for index, model in ipairs(redis.call('ZRANGE', K.stats_models, 0, -1)) do
  totals[index] = {model, redis.call('HGETALL', K.stats_totals .. model)}
end
return totals
