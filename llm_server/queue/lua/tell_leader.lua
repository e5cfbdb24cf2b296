#!lua flags=allow-oom
-- Passes on a message that changes nothing in Redis.
-- ARGV: its kind, id and data.
-- Returns 1 if there is a leader.
--include base

return tell_leader(ARGV[1], ARGV[2], ARGV[3]) and 1 or 0
