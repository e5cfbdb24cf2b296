#!lua flags=allow-oom
-- Passes a message that takes no slot to the daemon that owns a backend.
-- ARGV: the backend, then the message's kind, id and data.
-- Returns 1 if the backend has an owner.
--include backends

local backend = get_backend(ARGV[1])
if not (backend and backend.owner) then return 0 end
tell(backend.owner, ARGV[2], ARGV[3], ARGV[4])
return 1
