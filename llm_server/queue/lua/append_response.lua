#!lua
-- Adds to a running response's log. With nothing to add, it only says whether the holder is still the holder.
-- ARGV: JSON {client, id, holder, runs, has_started, client_room, total_room}, then two values for each run: the
--   engine's chunks, and the events that were made of them. `runs` is how many come before these.
-- Returns how many runs the log has, or 'full' or 'taken'.
--include responses

local asked = cjson.decode(ARGV[1])
local client, id = asked.client, asked.id
local events, chunks = K.response_events .. id, K.response_chunks .. id

local response = get_response(client, id)
if not response or response.holder ~= asked.holder then return 'taken' end
local length = call('LLEN', events)
if length < asked.runs then return length end  -- Redis has failed over, and lost the last ones

local first, event_bytes, growth = 2 + 2 * (length - asked.runs), 0, 0
for index = first, #ARGV, 2 do
  event_bytes = event_bytes + RUN_BYTES + #ARGV[index + 1]
  growth = growth + RUN_BYTES + #ARGV[index] + #ARGV[index + 1]
end
if growth > 0 and not make_room(client, growth, asked.client_room, asked.total_room) then return 'full' end
for index = first, #ARGV, 2 do
  call('RPUSH', chunks, ARGV[index])
  length = call('RPUSH', events, ARGV[index + 1])
end
response.bytes, response.event_bytes = response.bytes + growth, response.event_bytes + event_bytes
response.has_started = response.has_started or asked.has_started
put_response(client, id, response)
count_bytes(client, growth)
keep_for(math.max(1, response.expires - now()), events, chunks)
if growth > 0 then announce() end
return length
