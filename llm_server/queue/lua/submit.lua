#!lua
-- Queues a job, unless it is over a rate or a quota. The only script that Redis refuses when it is out of memory.
-- ARGV: the job's id, its front, its owner, its model, its JSON, its payload (empty: in a blob), then its windows.
-- Returns what `count_in_windows` does.
--include jobs
--include windows

local job = {id = ARGV[1], front = ARGV[2], owner = ARGV[3], model = ARGV[4]}
local description, payload = ARGV[5], ARGV[6]
if not has_lease(job.front) then return no_lease() end

local verdict, used = count_in_windows(7)
if verdict[1] > 0 then
  call('UNLINK', K.blob .. job.id)
elseif call('SADD', K.jobs_of .. job.front, job.id) == 1 then
  local arrival = call('INCR', K.arrivals)
  local head = string.format('%s %s %s %d %.0f %.0f\n', job.front, job.owner, job.model, payload == '' and 1 or 0, arrival, now())
  call('HSET', K.jobs, job.id, head .. description)
  enqueue(job, arrival, payload)
  tell_leader(M.submitted, job.id, job.front .. '\n' .. cjson.encode(used) .. '\n' .. description)
end
return verdict
