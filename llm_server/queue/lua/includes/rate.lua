-- Requests per minute, in a window that starts with the client's first request.
--include state

-- Returns the requests left in the window and the milliseconds until it ends.
local function rate_window(client, per_minute)
  if not client.window_end or client.window_end <= now() then
    client.window_end, client.window_used = now() + 60000, 0
  end
  return per_minute - client.window_used, client.window_end - now()
end
