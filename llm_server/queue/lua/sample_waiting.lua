#!lua flags=no-writes
-- Picks waiting jobs to show, the same number from each owner as far as they have them.
-- ARGV: the most to pick.
-- Returns their ids.

local most, ids = tonumber(ARGV[1]), {}
local owners, sizes = redis.call('SRANDMEMBER', K.waiting_owners, most), {}
for _, owner in ipairs(owners) do sizes[owner] = redis.call('ZCARD', K.waiting_of .. owner) end
table.sort(owners, function(one, other) return sizes[one] < sizes[other] end)
for index, owner in ipairs(owners) do
  local share = math.floor((most - #ids) / (#owners - index + 1))
  for _, id in ipairs(redis.call('ZRANGE', K.waiting_of .. owner, 0, share - 1)) do ids[#ids + 1] = id end
end
return ids
