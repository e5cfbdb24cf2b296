#!lua
-- Stores a response, or replaces a running one with its end.
-- ARGV: JSON {client, id, user, outputs, keep_ms, holder, ends, runs, client_room, total_room}, the Response, its
--   request, its last events, then three values for each node: digest, name and JSON. The first node is its setup, and
--   the others are its items, oldest first. `holder` begins a background response. `ends` names the holder that ends
--   one, and `runs` is how many runs of events that holder has written.
-- Returns 'done', 'full', 'taken' or 'behind'.
--include responses

local asked, body, request, events = cjson.decode(ARGV[1]), ARGV[2], ARGV[3], ARGV[4]
local client, id, SETUP = asked.client, asked.id, 5
local hash, task = K.responses .. client, id .. ' ' .. client

local before = get_response(client, id)
if (before and before.holder or '') ~= asked.ends then return 'taken' end
if asked.ends ~= '' and call('LLEN', K.response_events .. id) ~= asked.runs then return 'behind' end
forget_if_expired(client)

local function retain(digest)
  if digest == NO_NODE then return end
  local references, parent, name = links_of(client, digest)
  set_links(client, digest, references + 1, parent, name)
end

-- Adds the nodes at ARGV[first..last] that are new, and returns a reference to the last.
local function add_chain(first, last)
  local new, added = last + 3, 0
  while new > first and call('HEXISTS', hash, 'l:' .. ARGV[new - 3]) == 0 do new = new - 3 end
  local parent = new > first and ARGV[new - 3] or NO_NODE
  for index = new, last, 3 do
    local digest, name, item = ARGV[index], ARGV[index + 1], ARGV[index + 2]
    retain(parent)
    call('HSET', hash, 'n:' .. digest, item)
    set_links(client, digest, 0, parent, name)
    call('ZADD', K.response_items .. client, 0, name .. digest)
    parent, added = digest, added + NODE_BYTES + #item
  end
  retain(parent)
  count_bytes(client, added)
  return parent
end

local response = {
  user = asked.user, outputs = asked.outputs, holder = asked.holder, expires = now() + asked.keep_ms,
  setup = add_chain(SETUP, SETUP), last = add_chain(SETUP + 3, #ARGV - 2),
  event_bytes = (before and before.event_bytes or 0) + #events,
}
response.bytes = RESPONSE_BYTES + #body + #request + response.event_bytes
if before then
  release_node(client, before.last)
  release_node(client, before.setup)
end
count_bytes(client, response.bytes - (before and before.bytes or 0))
put_response(client, id, response)
call('HSET', hash, 'b:' .. id, body, 'q:' .. id, request)

-- The end of a background response stands even without room, since there is no other way to learn of it.
if not make_room(client, 0, asked.client_room, asked.total_room) and not before then
  drop_response(client, id)
  return 'full'
end

if asked.holder ~= '' then
  call('SADD', K.responses_running, task)
else
  call('SREM', K.responses_running, task)
  call('ZADD', K.response_ages .. client, now(), id)
end
call('ZADD', K.response_expiry, response.expires, task)
if before then
  call('UNLINK', K.response_chunks .. id)
  call('RPUSH', K.response_events .. id, events)
  call('PEXPIRE', K.response_events .. id, asked.keep_ms)
  announce()
end
keep_for(asked.keep_ms, hash, K.response_items .. client, K.response_ages .. client)
keep_for(asked.keep_ms, K.response_bytes, K.response_expiry, K.responses_running)
return 'done'
