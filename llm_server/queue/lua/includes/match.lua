-- Gives free slots to waiting jobs.
--include backends
--include lanes
--include affinity

local MATCH_BUDGET = 128

-- `wish` is a job or a lane: they name their needs alike. A context of 0 is unknown, and fits anything.
local function suits(backend, wish)
  local context = backend.contexts[wish.model]
  return context and (context == 0 or context >= wish.context) and backend.id ~= wish.avoid
    and not backend.withheld[wish.model]
    and (not wish.only or wish.only == backend.id) and (wish.continues == '' or backend.continues[wish.continues])
end

local function has_room(backend, may_use_reserve)
  return backend.busy < backend.slots - (may_use_reserve and 0 or backend.reserved)
end

local function first_with_room(open, wish, may_use_reserve)
  for _, id in ipairs(open) do
    local backend = get_backend(id)
    if suits(backend, wish) and has_room(backend, may_use_reserve) then return backend end
  end
end

-- Returns the backend for a job, and whether the job should rather be held for its warm one.
local function choose_backend(job, open)
  local may_use_reserve = job.priority > 0 or get_client(job.client).running == 0
  local free = first_with_room(open, job, may_use_reserve)
  local warm = free and job.warm and get_backend(job.warm)
  if not (warm and is_available(warm) and suits(warm, job)) then return free, false end
  if has_room(warm, may_use_reserve) then return warm, false end
  return free, job.hold_ms and call('SCARD', K.held_for .. warm.id) < warm.slots
end

local function dispatch(job, backend, payload)
  local client = get_client(job.client)
  job.backend, job.daemon, job.started = backend.id, backend.owner, now()
  client.running, backend.busy = client.running + 1, backend.busy + 1
  if not job.warm then backend.last_new = next_seq() end
  if job.hashes then remember_prefixes(job, backend.id) end
  refresh_backend(backend)
  if state.waiting > 0 then raise_floors(job, backend) end
  charge(job, job.prompt_cost)
  save_job(job)
  call('SADD', K.jobs_of .. job.daemon, job.id)
  tell(job.daemon, M.run, job.id, backend.id .. ' ' .. job.front .. ' ' .. payload)
end

local function head_of_lane(lane, open)
  local turns
  if first_with_room(open, lane, lane.priority > 0) then
    turns = K.turns
  elseif first_with_room(open, lane, true) then
    turns = K.idle_turns
  else
    return nil
  end
  local first = call('ZRANGE', turns .. lane.name, 0, 0, 'WITHSCORES')
  if not first[1] then return nil end
  local user = call('ZRANGE', K.user_turns .. lane.name .. '|' .. first[1], 0, 0)[1]
  local oldest = call('ZRANGE', line_key(lane.name, first[1], user), 0, 0, 'WITHSCORES')
  return {priority = lane.priority, served = tonumber(first[2]), id = oldest[1], seq = tonumber(oldest[2]), open = open}
end

local function goes_before(head, other)
  if not other then return true end
  if head.priority ~= other.priority then return head.priority > other.priority end
  if head.served ~= other.served then return head.served < other.served end
  return head.seq < other.seq
end

local function best_head(models)
  local best
  for model in pairs(models) do
    local open = call('ZRANGE', K.open .. model, 0, -1)
    for _, name in ipairs(open[1] and call('HKEYS', K.lanes .. model) or {}) do
      local head = head_of_lane(parse_lane(name), open)
      if head and goes_before(head, best) then best = head end
    end
  end
  return best
end

-- `models` is the set of models whose work, capacity or eligibility has changed.
-- Returns 1 if the budget ran out, so that the caller should match again.
local function match(models)
  for _ = 1, MATCH_BUDGET do
    local head = state.waiting > 0 and best_head(models)
    if not head then return 0 end
    local job = get_job(head.id)
    local backend, should_hold = choose_backend(job, head.open)
    dequeue(job)
    if should_hold then
      job.only = job.warm
      enqueue(job)
      tell(job.front, M.held, job.id, job.hold_ms)
    else
      local payload = call('HGET', K.payloads, job.id)
      call('HDEL', K.payloads, job.id)
      tell(job.front, M.started, job.id, backend.id)
      dispatch(job, backend, payload)
    end
  end
  return 1
end
