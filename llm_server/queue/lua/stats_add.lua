#!lua flags=allow-oom
-- Adds one front's batch of counts. A batch that is sent again is counted once.
-- ARGV: the sender, the batch's number, the batch as JSON (see Batch in stats.py).
--include periods

local TOTALS_SECONDS = 30 * 86400
local MOST_MODELS, MOST_CLIENTS = 200, 1000

local sender, number, batch = ARGV[1], ARGV[2], cjson.decode(ARGV[3])
if call('SET', K.stats_batch .. sender, number, 'EX', 3600, 'GET') == number then return end

local function keep(key, period)
  call('EXPIRE', key, period.seconds * (period.kept + 1))
end

for model, counts in pairs(batch.totals) do
  for counter, count in pairs(counts) do call('HINCRBY', K.stats_totals .. model, counter, count) end
  call('EXPIRE', K.stats_totals .. model, TOTALS_SECONDS)
  call('ZADD', K.stats_models, now(), model)
end
for _, model in ipairs(call('ZRANGE', K.stats_models, 0, -MOST_MODELS - 1)) do
  call('ZREM', K.stats_models, model)
  call('UNLINK', K.stats_totals .. model)
end
call('EXPIRE', K.stats_models, TOTALS_SECONDS)

local minute = K.stats_minute .. current(MINUTE)
for counter, count in pairs(batch.sums) do call('HINCRBY', minute, counter, count) end
for counter, value in pairs(batch.maxima) do
  if value > (tonumber(call('HGET', minute, counter)) or -1) then call('HSET', minute, counter, value) end
end
keep(minute, MINUTE)

local recent = K.stats_recent .. current(RECENT)
for model, tokens in pairs(batch.generated) do call('HINCRBY', recent, model, tokens) end
keep(recent, RECENT)

for measure, clients in pairs(batch.clients) do
  local key = K.stats_clients .. measure .. ':' .. current(CLIENTS)
  for client, count in pairs(clients) do call('ZINCRBY', key, count, client) end
  call('ZREMRANGEBYRANK', key, 0, -MOST_CLIENTS - 1)
  keep(key, CLIENTS)
end
