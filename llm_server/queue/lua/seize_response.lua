#!lua flags=allow-oom
-- Names a new holder of a running response. The old one can then write no more.
-- ARGV: client, id, holder, 1 if that holder will only cancel it.
-- Returns the chunks of each run in its log, or nothing if it is not running.
--include responses

local client, id = ARGV[1], ARGV[2]
local response = get_response(client, id)
if not response or response.holder == '' then
  call('SREM', K.responses_running, id .. ' ' .. client)
  return false
end
response.holder, response.is_cancelled = ARGV[3], ARGV[4] == '1'
put_response(client, id, response)
return call('LRANGE', K.response_chunks .. id, 0, -1)
