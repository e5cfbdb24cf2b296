#!lua flags=no-writes
-- Reads stored items by name.
-- ARGV: client, the most bytes to return, then the names.
-- Returns each item's JSON, or '' for one that is unknown. Returns nothing if they are too large.
local client, left, items = ARGV[1], tonumber(ARGV[2]), {}

for index = 3, #ARGV do
  local name = ARGV[index]
  local found = redis.call('ZRANGEBYLEX', K.response_items .. client, '[' .. name, '(' .. name .. '~', 'LIMIT', 0, 1)[1]
  local item = found and redis.call('HGET', K.responses .. client, 'n:' .. string.sub(found, #name + 1)) or ''
  left = left - #item
  if left < 0 then return false end
  items[#items + 1] = item
end
return items
