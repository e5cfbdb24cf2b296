#!lua flags=allow-oom
-- Lists the registered workers, and forgets those that have lapsed.
-- ARGV: the most workers, then a backend and its record for each that Redis may have lost.
-- Returns a backend and its record for each worker.
--include base

for index = 2, #ARGV, 2 do
  if call('HLEN', K.registered) < tonumber(ARGV[1]) then call('HSETNX', K.registered, ARGV[index], ARGV[index + 1]) end
end
local stored, live = call('HGETALL', K.registered), {}
for index = 1, #stored, 2 do
  if cjson.decode(stored[index + 1]).lapses > now() then
    live[#live + 1] = stored[index]
    live[#live + 1] = stored[index + 1]
  else
    call('HDEL', K.registered, stored[index])
  end
end
return live
