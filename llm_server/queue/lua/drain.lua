#!lua flags=allow-oom
-- Stops or resumes sending new jobs to a backend.
-- ARGV: the backend, 1 to drain or 0 to resume.
-- Returns 1 if the backend exists.
--include backends

local backend = get_backend(ARGV[1])
if not backend then return 0 end
change_backend(backend, {drained = ARGV[2] == '1'})
tell_everyone(M.cluster)
return 1
