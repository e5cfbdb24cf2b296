#!lua flags=no-writes
-- Looks up entries by name.
-- KEYS: names. ARGV: the names.
-- Returns the id of an entry for each, or ''.
local ids = {}
for index, name in ipairs(ARGV) do
  local found = redis.call('ZRANGEBYLEX', KEYS[1], '[' .. name, '(' .. name .. '~', 'LIMIT', 0, 1)[1]
  ids[index] = found and string.sub(found, #name + 1) or ''
end
return ids
