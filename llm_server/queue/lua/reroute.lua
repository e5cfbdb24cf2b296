#!lua flags=allow-oom
-- Changes which backends a waiting job will take, and ends any hold for a warm one. It keeps its place.
-- ARGV: the front, the job, the context that it needs, the backend to avoid, its `overflow` (empty: none),
-- and 1 if a hosted backend may take it.
--include match

local job = get_job(ARGV[2])
if not job or job.front ~= ARGV[1] or job.daemon then return end
move(job, {
  context = tonumber(ARGV[3]), avoid = ARGV[4], overflow = tonumber(ARGV[5]) or false, hosted = ARGV[6] == '1',
  only = false, warm_wait_ms = false,
})
match({[job.pool] = true})
commit()
