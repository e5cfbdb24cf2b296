#!lua flags=allow-oom
-- Counts a call that takes no slot against a client's rate.
-- ARGV: the client, its requests per minute.
-- Returns what submit.lua returns.
--include rate

local client = get_client(ARGV[1])
local left, window_ms = rate_window(client, tonumber(ARGV[2]))
if left > 0 then client.window_used = client.window_used + 1 end
commit()
return {left > 0 and 'accepted' or 'per_minute', math.max(left - 1, 0), window_ms, ''}
