-- The ways in which a job ends.
--include match

local function forget(job)
  call('HDEL', K.jobs, job.id)
  call('SREM', K.jobs_of .. job.front, job.id)
  if job.has_blob then call('UNLINK', K.blob .. job.id) end
end

local function drop_waiting(job)
  dequeue(job)
  call('HDEL', K.payloads, job.id)
  forget(job)
end

-- Gives back the slot and the client's counts, and adds to `pools` those that may now have a match.
local function end_running(job, total_cost, pools)
  local backend = get_backend(job.backend)
  count_running(job, backend, -1)
  charge(job, total_cost)
  note_visit(job)
  try_gates(job)
  call('SREM', K.jobs_of .. job.daemon, job.id)
  forget(job)
  pools[job.pool] = true
  return add_pools(pools, backend)
end

-- A running job keeps its slot until the daemon has hung up on the backend.
local function cancel(job)
  if job.daemon then
    tell(job.daemon, M.cancel, job.id)
  else
    drop_waiting(job)
  end
end
