-- Stored responses. Each client has one hash, with these fields:
--   r:ID  JSON {user, last, setup, outputs, bytes, event_bytes, expires, holder, has_started, is_cancelled}
--   b:ID  the Response, without its setup and output        q:ID  its request, while it runs
--   n:DIGEST  a node: one item, as JSON        l:DIGEST  that node's links: "references parent name"
-- A node's digest covers its parent's, so conversations that begin alike share their nodes. A response refers to its
-- `last` item and to its `setup`. It has a `holder` for as long as it runs in the background.
--include base

local NO_NODE, ALL = '-', '*'
local NODE_BYTES, RESPONSE_BYTES, RUN_BYTES = 400, 600, 32  -- what Redis needs beside the text
local SHARE_OF_MAXMEMORY = 0.25

local function bytes_of(client)
  return tonumber(call('ZSCORE', K.response_bytes, client)) or 0
end

local function count_bytes(client, growth)
  for _, member in ipairs({client, ALL}) do
    if tonumber(call('ZINCRBY', K.response_bytes, growth, member)) <= 0 then call('ZREM', K.response_bytes, member) end
  end
end

-- Keys expire by themselves if no front is there to remove responses.
local function forget_if_expired(client)
  if call('EXISTS', K.responses .. client) == 0 then count_bytes(client, -bytes_of(client)) end
end

local function get_response(client, id)
  local stored = call('HGET', K.responses .. client, 'r:' .. id)
  return stored and cjson.decode(stored)
end

local function put_response(client, id, response)
  call('HSET', K.responses .. client, 'r:' .. id, cjson.encode(response))
end

local function links_of(client, digest)
  local references, parent, name = string.match(call('HGET', K.responses .. client, 'l:' .. digest), '(%d+) (%S+) (%S+)')
  return tonumber(references), parent, name
end

local function set_links(client, digest, references, parent, name)
  call('HSET', K.responses .. client, 'l:' .. digest, references .. ' ' .. parent .. ' ' .. name)
end

local function release_node(client, digest)
  local hash, freed = K.responses .. client, 0
  while digest ~= NO_NODE do
    local references, parent, name = links_of(client, digest)
    if references > 1 then
      set_links(client, digest, references - 1, parent, name)
      break
    end
    freed = freed + NODE_BYTES + call('HSTRLEN', hash, 'n:' .. digest)
    call('HDEL', hash, 'n:' .. digest, 'l:' .. digest)
    call('ZREM', K.response_items .. client, name .. digest)
    digest = parent
  end
  count_bytes(client, -freed)
end

local function announce()
  redis.pcall('PUBLISH', K.response_news, '')  -- where the user may not publish, the readers' poll finds it
end

local function drop_response(client, id)
  local response = get_response(client, id)
  if response then
    release_node(client, response.last)
    release_node(client, response.setup)
    count_bytes(client, -response.bytes)
    call('HDEL', K.responses .. client, 'r:' .. id, 'b:' .. id, 'q:' .. id)
  end
  forget_if_expired(client)
  call('UNLINK', K.response_events .. id, K.response_chunks .. id)
  call('ZREM', K.response_ages .. client, id)
  call('ZREM', K.response_expiry, id .. ' ' .. client)
  call('SREM', K.responses_running, id .. ' ' .. client)
end

local function drop_oldest(client)
  local id = call('ZRANGE', K.response_ages .. client, 0, 0)[1]
  if id then drop_response(client, id) else forget_if_expired(client) end
  return id ~= nil
end

local function drop_from_largest()
  for _, client in ipairs(call('ZREVRANGE', K.response_bytes, 0, 16)) do
    if client ~= ALL and drop_oldest(client) then return true end
  end
  return false
end

-- Drops responses that have ended until `growth` more bytes fit. Returns whether they do.
local function make_room(client, growth, client_room, total_room)
  local info = redis.pcall('INFO', 'memory')
  local maxmemory = type(info) == 'string' and tonumber(string.match(info, 'maxmemory:(%d+)')) or 0
  if maxmemory > 0 then total_room = math.min(total_room, maxmemory * SHARE_OF_MAXMEMORY) end
  if growth > math.min(client_room, total_room) then return false end
  while bytes_of(client) + growth > client_room do
    if not drop_oldest(client) then return false end
  end
  while bytes_of(ALL) + growth > total_room do
    if not drop_from_largest() then return false end
  end
  return true
end

local function keep_for(milliseconds, ...)
  for _, key in ipairs({...}) do
    if call('PTTL', key) < milliseconds then call('PEXPIRE', key, milliseconds) end
  end
end
