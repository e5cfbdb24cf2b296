#!lua flags=allow-oom
-- Counts a call that takes no slot against the rates of a client and its user, unless it is over either.
-- ARGV: the client, its requests per minute, the user, theirs (a rate may be empty), 1 to count or 0 only to look.
-- Returns what submit.lua returns.
--include rate

local calls, rated = tonumber(ARGV[5]), {}
local nearest, left, window_ms
for _, rate in ipairs({{'per_minute', ARGV[1], ARGV[2]}, {'user_per_minute', ARGV[1] .. '|' .. ARGV[3], ARGV[4]}}) do
  if rate[3] ~= '' then
    local record = get_client(rate[2])
    local own_left, own_ms = rate_window(record, tonumber(rate[3]))
    if not nearest or own_left < left then nearest, left, window_ms = rate[1], own_left, own_ms end
    rated[#rated + 1] = record
  end
end
if left <= 0 then return {nearest, 0, window_ms, ''} end
if calls > 0 then
  for _, record in ipairs(rated) do record.window_used = record.window_used + calls end
  commit()
end
return {'accepted', left - calls, window_ms, ''}
