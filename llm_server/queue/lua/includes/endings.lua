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

-- Gives back the slot and the client's count, and adds to `models` those that may now have a match.
local function end_running(job, total_cost, models)
  local client, backend = get_client(job.client), get_backend(job.backend)
  client.running, backend.busy = client.running - 1, backend.busy - 1
  refresh_backend(backend)
  charge(job, total_cost)
  call('SREM', K.jobs_of .. job.daemon, job.id)
  forget(job)
  add_models(models, backend)
  for _, lane in ipairs(client.waiting > 0 and call('SMEMBERS', K.lanes_of .. job.client) or {}) do
    models[parse_lane(lane).model] = true
  end
  return models
end

-- A running job keeps its slot until the daemon has hung up on the backend.
local function cancel(job)
  if job.daemon then
    tell(job.daemon, M.cancel, job.id)
  else
    drop_waiting(job)
  end
end
