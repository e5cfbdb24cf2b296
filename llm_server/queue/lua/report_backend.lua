#!lua flags=allow-oom
-- Stores what its owner has learnt about a backend.
-- ARGV: the daemon, the backend, BackendFacts, BackendNotes,
-- and 1 if the fronts should hear of it at once.
-- Returns 1 if it should be called again.
--include match

local backend, facts = get_backend(ARGV[2]), cjson.decode(ARGV[3])
if not backend or backend.owner ~= ARGV[1] then return 0 end

-- An owner that has never reached the backend keeps what its predecessor knew.
if facts.contexts then
  backend.slots, backend.reserved = facts.slots, facts.reserved
  backend.continues, backend.overflow = facts.continues or backend.continues, facts.overflow
  set_listing(backend, {
    contexts = facts.contexts, unloaded = facts.unloaded or {}, withheld = facts.withheld or {},
    devices = facts.devices or {}, is_overflow = facts.overflow ~= nil,
  })
end
backend.checked, backend.hosted = true, facts.hosted
set_availability(backend, 'up', facts.up)
call('HSET', K.backend_notes, backend.id, ARGV[4])
if ARGV[5] == '1' then tell_everyone(M.cluster) end
local more = match(add_pools({}, backend))
commit()
return more
