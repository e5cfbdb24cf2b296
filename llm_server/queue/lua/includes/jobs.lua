-- A job's way through Redis: it waits, runs and ends. Its record begins with a line that the scripts read.
--include backends

local function get_job(id)
  local front, owner, model, blob = string.match(call('HGET', K.jobs, id) or '', '^(%S+) (%S+) (%S+) (%d)')
  if not front then return nil end
  local backend, daemon = string.match(call('HGET', K.running, id) or '', '^(%S+) (%S+)')
  return {id = id, front = front, owner = owner, model = model, has_blob = blob == '1', backend = backend, daemon = daemon}
end

local function enqueue(job, arrival, payload)
  call('ZADD', K.queue, arrival, job.id)
  call('ZADD', K.waiting_of .. job.owner, arrival, job.id)
  call('SADD', K.waiting_owners, job.owner)
  add_to_count(K.waiting_for, job.model, 1)
  call('HSET', K.payloads, job.id, payload)
end

local function dequeue(job)
  call('ZREM', K.queue, job.id)
  call('ZREM', K.waiting_of .. job.owner, job.id)
  if call('EXISTS', K.waiting_of .. job.owner) == 0 then call('SREM', K.waiting_owners, job.owner) end
  add_to_count(K.waiting_for, job.model, -1)
  call('HDEL', K.payloads, job.id)
end

-- Gives back all that the job holds. `used` is for the leader, if it is known.
local function end_job(job, used)
  call('HDEL', K.jobs, job.id)
  call('SREM', K.jobs_of .. job.front, job.id)
  if job.has_blob then call('UNLINK', K.blob .. job.id) end
  tell_leader(M.ended, job.id, used)
  if not job.daemon then return dequeue(job) end
  call('HDEL', K.running, job.id)
  call('SREM', K.jobs_of .. job.daemon, job.id)
  local backend = add_to_count(K.busy, job.backend, -1) == 0 and get_backend(job.backend)
  if backend and backend.removed then change_backend(backend, {}) end
end

-- A running job keeps its slot until the daemon has hung up on the backend. The mark tells a new leader that the
-- job's request may have been settled.
local function cancel(job)
  if not job.daemon then return end_job(job) end
  call('HSET', K.running, job.id, string.match(call('HGET', K.running, job.id), '^%S+ %S+ %S+') .. ' cancelled')
  tell(job.daemon, M.cancel, job.id)
end
