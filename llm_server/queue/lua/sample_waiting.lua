#!lua flags=no-writes
-- Picks waiting jobs to show, the same number from each client as far as they have them.
-- ARGV: the most to pick.
-- Returns their ids.

local most, ids = tonumber(ARGV[1]), {}
local clients = redis.call('ZRANGE', K.crowd, 0, most - 1)
for index, client in ipairs(clients) do
  local share = math.floor((most - #ids) / (#clients - index + 1))
  for _, id in ipairs(redis.call('ZRANGE', K.waiting_of .. client, 0, share - 1)) do ids[#ids + 1] = id end
end
return ids
