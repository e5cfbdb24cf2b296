#!lua flags=no-writes
-- Reads some of a background response's events.
-- ARGV: client, id, how many runs to skip.
-- Returns {'running', 'ended' or 'gone', the next runs}.
--include responses

local MOST_RUNS = 200
local response, events, skipped = get_response(ARGV[1], ARGV[2]), K.response_events .. ARGV[2], tonumber(ARGV[3])
if not response then return {'gone', {}} end
return {response.holder == '' and 'ended' or 'running', call('LRANGE', events, skipped, skipped + MOST_RUNS - 1)}
