#!lua flags=allow-oom
-- Counts the tokens of a request that has ended. The leader then gives back what it had set aside.
-- ARGV: the request, its tokens, then the counters of its quotas.
--include windows

local used = {}
for index = 3, #ARGV do
  local _, ends = read_window(ARGV[index])
  used[ARGV[index]] = ends and call('HINCRBY', K.used, ARGV[index], ARGV[2]) or 0
end
tell_leader(M.settled, ARGV[1], cjson.encode(used))
