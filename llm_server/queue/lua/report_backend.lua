#!lua flags=allow-oom
-- Stores what its owner has learnt about a backend. What an owner does not know stays as its predecessor left it.
-- ARGV: the daemon, the backend, BackendFacts, Listing (or empty), BackendNotes, 1 if the fronts should hear at once.
--include backends

local backend = get_backend(ARGV[2])
if not backend or backend.owner ~= ARGV[1] then return end
if ARGV[4] ~= '' then call('HSET', K.listings, backend.id, ARGV[4]) end
call('HSET', K.backend_notes, backend.id, ARGV[5])
backend.checked = true
change_backend(backend, cjson.decode(ARGV[3]))
if ARGV[6] == '1' then tell_everyone(M.cluster) end
