#!lua flags=allow-oom
-- Records a worker's registration or heartbeat. It lapses after three of the longest pauses seen between its beats.
-- ARGV: the backend, its URL, 1 to register or 0 for a beat, the least and the most time to lapse in ms, the most workers.
-- Returns 1 if the worker is now registered.
--include base

local id, url, is_greeting = ARGV[1], ARGV[2], ARGV[3] == '1'
local least_ms, most_ms, most_workers = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])

local stored = call('HGET', K.registered, id)
local worker = stored and cjson.decode(stored)
if is_greeting then
  if not stored and call('HLEN', K.registered) >= most_workers then return 0 end
  worker = {url = url, pause = 0, lapses = now() + most_ms}
  tell_everyone(M.cluster)
elseif worker and worker.url == url and worker.lapses > now() then
  worker.pause = math.max(worker.pause, now() - worker.heard)
  worker.lapses = now() + math.min(most_ms, math.max(least_ms, 3 * worker.pause))
else
  return 0
end
worker.heard = now()
call('HSET', K.registered, id, cjson.encode(worker))
return 1
