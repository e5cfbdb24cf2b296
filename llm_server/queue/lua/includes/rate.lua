-- Requests per minute, in a window that starts with the client's first request.
--include state

local WINDOW_MS = 60000

-- Returns the requests left in the window and the milliseconds until it ends.
local function rate_window(client, per_minute)
  if not client.window_end or client.window_end <= now() then
    client.window_end, client.window_used = now() + WINDOW_MS, 0
  end
  client.window_end = math.min(client.window_end, now() + WINDOW_MS)  -- the clock has just been set back
  return per_minute - client.window_used, client.window_end - now()
end
