#!lua flags=no-writes
-- Reads a stored response.
-- ARGV: client, id, and 'output' or 'all' for the items that are wanted.
-- Returns {its record, the Response, its request, its setup, {digest, JSON} for each item, newest first}, or nothing.
--include responses

local client, id = ARGV[1], ARGV[2]
local hash, response = K.responses .. client, get_response(client, id)
if not response or response.expires <= now() then return false end

local items, digest = {}, response.last
while digest ~= NO_NODE and (ARGV[3] == 'all' or #items < response.outputs) do
  items[#items + 1] = {digest, call('HGET', hash, 'n:' .. digest)}
  digest = select(2, links_of(client, digest))
end
local found = call('HMGET', hash, 'r:' .. id, 'b:' .. id, 'q:' .. id, 'n:' .. response.setup)
found[5] = items
return found
