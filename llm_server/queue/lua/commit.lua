#!lua flags=allow-oom
-- Carries out the scheduler's decisions. A stale leader can choose badly, but cannot overfill a backend or run a job
-- twice, since each decision is checked against the truth here.
-- ARGV: the leader's token, then for each decision its verb, its subject and two details.
-- Returns 0 if the token is no longer the leader's.
--include jobs

local ANSWER_SECONDS, SAVED_SECONDS, SAVED_PREFIX_BATCHES = 5, 1800, 200

if call('GET', K.leader) ~= ARGV[1] then return 0 end

local verbs = {}

function verbs.start(id, place, waits)
  local job, backend_id, daemon = get_job(id), string.match(place, '^(%S+) (%S+)$')
  if not job or job.daemon then return end  -- the news of its end is on its way
  local backend = get_backend(backend_id)
  local is_open = backend and is_available(backend) and backend.owner == daemon and not backend.silent
  if not (is_open and busy_slots(backend_id) < backend.slots) then return tell_leader(M.refused, id) end
  tell(daemon, M.run, id, backend_id .. ' ' .. job.front .. ' ' .. call('HGET', K.payloads, id))
  tell(job.front, M.started, id, backend_id .. ' ' .. waits)
  dequeue(job)
  add_to_count(K.busy, backend_id, 1)
  call('HSET', K.running, id, string.format('%s %.0f', place, now()))
  call('SADD', K.jobs_of .. daemon, id)
end

function verbs.shed(id, limit, waits)
  local job = get_job(id)
  if not job or job.daemon then return end
  end_job(job)
  tell(job.front, M.shed, id, waits .. '\n' .. limit)
end

function verbs.pause(id, is_for_unload)
  local job = get_job(id)
  if job and job.daemon then tell(job.daemon, M.pause, id, is_for_unload) end
end

function verbs.order(daemon, number, order)
  if not has_lease(daemon) then return end
  call('HSET', K.orders, daemon, number)
  tell(daemon, M.order, '-', order)
end

function verbs.answer(question, answer)
  call('RPUSH', K.answer .. question, answer)
  call('EXPIRE', K.answer .. question, ANSWER_SECONDS)
end

function verbs.forecast(forecast, is_news)
  call('SET', K.forecast, forecast)
  if is_news == '1' then tell_everyone(M.cluster) end
end

function verbs.save(shares, prefixes, prompts)
  call('SET', K.saved_shares, shares, 'EX', SAVED_SECONDS)
  if prefixes == '{}' and prompts == '{}' then return end
  call('XADD', K.saved_prefixes, 'MAXLEN', SAVED_PREFIX_BATCHES, '*', '', prefixes, 'prompts', prompts)
  call('EXPIRE', K.saved_prefixes, SAVED_SECONDS)
end

for index = 2, #ARGV, 4 do verbs[ARGV[index]](unpack(ARGV, index + 1, index + 3)) end
return 1
