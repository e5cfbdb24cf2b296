#!lua flags=allow-oom
-- Matches once more on a daemon's backends, as a backstop.
-- ARGV: the daemon.
-- Returns 1 if it should be called again.
--include match

local pools = {}
for _, id in ipairs(state.waiting > 0 and call('HKEYS', K.backends) or {}) do
  if get_backend(id).owner == ARGV[1] then add_pools(pools, get_backend(id)) end
end
local more = match(pools)
commit()
return more
