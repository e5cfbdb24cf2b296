#!lua flags=allow-oom
-- Changes which backends a waiting job will take, and ends any hold for a warm one. It keeps its place.
-- ARGV: the front, the job, the context that it needs, the backend to avoid.
--include match

local job = get_job(ARGV[2])
if not job or job.front ~= ARGV[1] or job.daemon then return end
dequeue(job)
job.context, job.avoid, job.only, job.hold_ms = tonumber(ARGV[3]), ARGV[4], nil, nil
enqueue(job)
match({[job.model] = true})
commit()
