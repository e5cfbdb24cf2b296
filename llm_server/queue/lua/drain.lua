#!lua flags=allow-oom
-- Stops or resumes sending new jobs to a backend.
-- ARGV: the backend, 1 to drain or 0 to resume.
--include backends

local backend = get_backend(ARGV[1])
if not backend then return end
change_backend(backend, {drained = ARGV[2] == '1'})
tell_everyone(M.cluster)
