#!lua flags=allow-oom
-- Stores what a daemon says of the engines and models that it loads on demand.
-- ARGV: the daemon, its report.
--include base

local daemon = ARGV[1]
if not has_lease(daemon) then return no_lease() end
call('HSET', K.residents, daemon, string.format('%.0f\n%s', now(), ARGV[2]))
tell_leader(M.residents, daemon, (call('HGET', K.orders, daemon) or 0) .. '\n' .. ARGV[2])
