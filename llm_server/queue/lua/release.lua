#!lua flags=allow-oom
-- Gives up a backend. Its running jobs keep their slots, so another daemon can take over at once.
-- ARGV: its owner (empty for one that has none), the backend, 1 if it has left the cluster.
--include backends

local backend = get_backend(ARGV[2])
if not backend or (backend.owner or '') ~= ARGV[1] then return end
disown(backend, ARGV[3] == '1')
tell_everyone(M.cluster)
