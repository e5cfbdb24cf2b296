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

-- A slot that two jobs share (see prefetch.lua) stays with the one that is left.
local function leave_slot(job, backend)
  if job.behind then
    local ahead = get_job(job.behind)
    ahead.next = nil
    return save_job(ahead)
  end
  count_slot(job, backend, -1)
  if job.next then
    local heir = get_job(job.next)
    heir.behind, heir.started = nil, now()
    count_slot(heir, backend, 1)
    save_job(heir)
    tell(heir.front, M.started, heir.id, backend.id)
  end
end

-- Gives back the slot and the client's counts, and adds to `pools` those that may now have a match.
local function end_running(job, total_cost, pools)
  local backend = get_backend(job.backend)
  count_running(job, -1)
  leave_slot(job, backend)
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
