#!lua flags=allow-oom
-- Counts what a request has used, now that it has ended. The leader then gives back what it had set aside.
-- ARGV: the request, then for each of its quotas the counter, what it adds, and what drains in a minute.
--include windows

local used = {}
for index = 2, #ARGV, 3 do
  local counter, drains = ARGV[index], tonumber(ARGV[index + 2])
  local before, ends = read_window(counter)
  used[counter] = 0
  if ends or drains > 0 then
    used[counter] = before + ARGV[index + 1]
    write_window(counter, used[counter], ends, drains)
  end
end
tell_leader(M.settled, ARGV[1], cjson.encode(used))
