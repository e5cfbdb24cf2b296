-- Gives free slots to waiting jobs.
--include turns
--include affinity

local MATCH_BUDGET = 128

local last_in_slot  -- the job to which this script last gave a slot

-- Returns the backend for a job, and for how many ms the job should be held for it instead of starting.
local function choose_backend(job, open)
  local free = find_room(open, job, is_idle(job))
  if not free or job.only then return free end
  local warm, hold_ms = prefer_warm(job, free, is_idle(job))
  return warm or free, hold_ms
end

local function offer_to_pause(job)
  call('ZADD', K.pausable .. job.pool, job.priority * ORDER_RANGE + (ORDER_RANGE - 1 - job.seq % ORDER_RANGE), job.id)
end

local function count_running(job, step)
  local counted = {job.pool, contest_of(job)}
  for _, record in pairs(records_of(job)) do
    record.running = record.running + step
    for _, name in ipairs(counted) do
      local runs = (record.runs[name] or 0) + step
      record.runs[name] = runs > 0 and runs or nil
    end
  end
end

local function count_slot(job, backend, step)
  backend.busy = backend.busy + step
  refresh_backend(backend)
  if step < 0 then
    call('ZREM', K.running .. job.pool, job.id)
    if job.pausable then call('ZREM', K.pausable .. job.pool, job.id) end
  elseif not backend.overflow then
    call('ZADD', K.running .. job.pool, job.priority, job.id)
    if job.pausable then offer_to_pause(job) end
    last_in_slot = job
  end
end

local function dispatch(job, backend, payload)
  job.backend, job.daemon, job.started = backend.id, backend.owner, now()
  if not could_pause(job, backend) then job.pausable = nil end
  if not (job.hashes and not backend.overflow and remember_prefixes(job, backend)) then backend.last_new = next_seq() end
  job.hashes, job.sizes = nil, nil
  count_running(job, 1)
  if not job.behind then count_slot(job, backend, 1) end
  if state.waiting > 0 then raise_floors(job) end
  charge(job, job.prompt_cost)
  save_job(job)
  call('SADD', K.jobs_of .. job.daemon, job.id)
  tell(job.daemon, M.run, job.id, backend.id .. ' ' .. job.front .. ' ' .. (job.behind or '') .. ' ' .. payload)
end

local function start_waiting(job, backend)
  dequeue(job)
  local payload = call('HGET', K.payloads, job.id)
  call('HDEL', K.payloads, job.id)
  if not job.behind then tell(job.front, M.started, job.id, backend.id) end
  dispatch(job, backend, payload)
end

-- The first job in one tree that has room, or `best` if that goes before it. Also whether any lane had no room.
local function best_in_tree(tree, pool, open, best)
  local for_idle, was_refused = tree == K.idle_turns, false
  local lanes, after = next_lanes(tree, pool)
  while lanes and not (best and standing(best) < after) do
    local any_lane = {pool = pool, priority = lanes[1].priority, pausable = state.pausable > 0 and 'afresh' or nil}
    if not find_room(open, any_lane, for_idle) then return best, true end  -- nor is there for a lower priority
    for _, lane in ipairs(lanes) do
      local has_room = find_room(open, lane, for_idle)
      local head = has_room and head_of_lane(tree, lane)
      if head and goes_before(head, best) then best, head.open = head, open end
      was_refused = was_refused or not has_room
    end
    if best and standing(best) <= after then break end
    lanes, after = next_lanes(tree, pool, after)
  end
  return best, was_refused
end

local function best_head(pools)
  local best, was_refused
  for pool in pairs(state.waiting > 0 and pools or {}) do
    local open = call('ZRANGE', K.open .. pool, 0, -1)
    if open[1] then
      best, was_refused = best_in_tree(K.turns, pool, open, best)
      if was_refused then best = best_in_tree(K.idle_turns, pool, open, best) end
    end
  end
  return best
end

-- Moves some strays to their new lanes. Once none is left, it adds every pool to `pools` and returns true.
local function move_strays(pools)
  local strays = call('ZPOPMIN', K.strays, MATCH_BUDGET)
  for index = 1, #strays, 2 do
    local job = get_job(strays[index])
    if job and not job.daemon then move(job, {}) end
  end
  if call('EXISTS', K.strays) == 1 then return false end
  state.has_strays, state_changed = nil, true
  for _, route in ipairs(call('HVALS', K.routes)) do pools[cjson.decode(route).pool] = true end
  return true
end

-- `pools` is the set of pools whose work, capacity or eligibility has changed.
-- Returns 1 if the budget ran out, so that the caller should match again.
local function match(pools)
  local may_match = not state.has_strays or move_strays(pools)
  for _ = 1, may_match and MATCH_BUDGET or 0 do
    local head = best_head(pools)
    while unpark(head, pools) do head = best_head(pools) end
    if not head then return 0 end
    local job = get_job(head.id)
    local backend, hold_ms = choose_backend(job, head.open)
    if hold_ms then
      move(job, {only = backend.id})
      tell(job.front, M.held, job.id, hold_ms)
    else
      start_waiting(job, backend)
    end
  end
  while unpark(nil, pools) do end
  return 1
end
