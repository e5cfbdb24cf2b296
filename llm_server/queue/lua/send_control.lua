#!lua flags=allow-oom
-- Counts a call that needs no slot against a client's rate, and passes it to a backend's owner, or to everyone.
-- ARGV: the client, its requests per minute (empty: no limit), the entry's kind, id and data, the backend
-- ("*": everyone; empty: nobody).
-- Returns {verdict, requests left this minute, ms until the minute ends, the backend if its owner was told}.
--include backends
--include rate

local per_minute, kind, id, data, target = tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5], ARGV[6]
local left, window_ms = 0, 0
if per_minute then
  local client = get_client(ARGV[1])
  left, window_ms = rate_window(client, per_minute)
  if left <= 0 then return {'per_minute', 0, window_ms, ''} end
  client.window_used, left = client.window_used + 1, left - 1
  commit()
end
if target == '*' then tell_everyone(kind, data) end
local backend = get_backend(target)
if not (backend and backend.owner) then return {'accepted', left, window_ms, ''} end
tell(backend.owner, kind, id, data)
return {'accepted', left, window_ms, target}
