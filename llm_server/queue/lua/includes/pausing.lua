-- Takes a slot from a reply that can go on later, for a waiting job that is owed one. One pause at a time in a pool.
--include endings

local WAIT_BEFORE_PAUSING_MS = 80  -- a slot may come free by itself. Background work makes way at once
local ANSWER_MS = 1000  -- for the daemon to pause the job, or to decline
local MOST_CANDIDATES, MOST_LANES = 64, 16

-- Whether a job is owed the slot of a running one: it has a higher priority, or else its person runs nothing and the
-- other side runs several. The sides are those where the two part: shares, clients or users. A side that runs
-- something takes a slot only while it stays the smaller, so inventing users gains nothing.
local function is_owed(job, victim)
  if job.priority ~= victim.priority then return job.priority > victim.priority end
  if job.background or not is_idle(job) then return false end
  local by_share = job.share ~= victim.share
  local ours = get_client(by_share and job.share or job.client ~= victim.client and job.client or person_id(job))
  local theirs = get_client(by_share and victim.share or job.client ~= victim.client and victim.client or person_id(victim))
  local our_runs, their_runs = ours.runs[victim.pool] or 0, theirs.runs[victim.pool]
  local our_weight, their_weight = by_share and ours.weight or 1, by_share and theirs.weight or 1
  return their_runs > 1 and (our_runs == 0 or (their_runs - 1) / their_weight >= (our_runs + 1) / our_weight)
end

-- Whether the job could start on the backend, once `freed` more of its slots were free.
local function could_start(job, backend, freed)
  return is_available(backend) and suits(backend, job)
    and backend.busy - freed < usable_slots(backend, job, is_idle(job))
end

-- The running jobs that could be paused, in the order in which they should be: the lowest priority, then the share
-- and the person that run most, then the newest.
local function candidates_in(pool)
  local candidates, keys = {}, {}
  for index, id in ipairs(call('ZRANGE', K.pausable .. pool, 0, MOST_CANDIDATES - 1)) do
    local job = get_job(id)
    local share = get_client(job.share)
    candidates[index] = job
    keys[job] = {job.priority, -share.runs[pool] / share.weight, -get_client(person_id(job)).runs[pool], index}
  end
  table.sort(candidates, function(one, other)
    for index, value in ipairs(keys[one]) do
      if value ~= keys[other][index] then return value < keys[other][index] end
    end
    return false
  end)
  return candidates
end

local function victim_for(job, candidates)
  local is_spare = not is_idle(job) and must_leave_spare(job, #candidates - 1)
  for _, victim in ipairs(candidates) do
    local backend = get_backend(victim.backend)
    if is_owed(job, victim) and could_start(job, backend, 1) and (not is_spare or may_borrow_spare(job, backend)) then
      return victim
    end
  end
end

-- The heads of the first lanes that might be owed a slot, in their order. A held job has a free slot to go to.
local function claimants_in(pool, lowest_priority)
  local heads = {}
  for _, tree in ipairs(TREES) do
    local last = standing({priority = lowest_priority + (tree == K.turns and 1 or 0)})
    for _, name in ipairs(call('ZRANGE', tree .. pool, '-inf', last, 'BYSCORE', 'LIMIT', 0, MOST_LANES)) do
      local lane = parse_lane(name)
      heads[#heads + 1] = not lane.only and head_of_lane(tree, lane) or nil
    end
  end
  table.sort(heads, goes_before)
  return heads
end

local function lowest_pausable_priority(pool)
  local lowest = tonumber(call('ZRANGE', K.pausable .. pool, 0, 0, 'WITHSCORES')[2])
  return lowest and math.floor(lowest / ORDER_RANGE)
end

-- Asks for a pause if one is owed. Returns the ms until a job will have waited long enough for one, if any.
local function reclaim(pool)
  local lowest = lowest_pausable_priority(pool)
  if not lowest or state.has_strays or call('EXISTS', K.pausing .. pool) == 1 then return nil end
  local candidates, soonest
  for _, head in ipairs(claimants_in(pool, lowest)) do
    candidates = candidates or candidates_in(pool)
    local job = get_job(head.id)
    local victim, early_ms = victim_for(job, candidates), job.submitted + WAIT_BEFORE_PAUSING_MS - now()
    if victim and early_ms > 0 and not victim.background then
      soonest = math.min(soonest or early_ms, early_ms)
    elseif victim then
      victim.yields_to = job.id
      save_job(victim)
      call('ZREM', K.pausable .. pool, victim.id)
      call('SET', K.pausing .. pool, victim.id, 'PX', ANSWER_MS)
      tell(victim.daemon, M.pause, victim.id)
      return nil
    end
  end
  return soonest
end

local function end_pause(victim)
  if call('GET', K.pausing .. victim.pool) == victim.id then call('DEL', K.pausing .. victim.pool) end
end

-- Gives the slot of a job that has ended to the one that it was asked to make way for.
local function hand_over(victim)
  end_pause(victim)
  local job, backend = get_job(victim.yields_to), get_backend(victim.backend)
  if job and not job.daemon and job.pool == get_route(job.model).pool and is_below_limits(job)
    and could_start(job, backend, 0) then
    start_waiting(job, backend)
  end
end
