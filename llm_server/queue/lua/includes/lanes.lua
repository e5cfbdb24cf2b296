-- The waiting jobs. A lane holds jobs that the same backends can take, so its head never blocks a job that could run.
-- Turns are a tree of sorted sets: a pool's lanes by rank, a lane's shares by counter, then their clients, then their
-- users, and at last a line of jobs by arrival. A second tree holds the same, for people with nothing running.
--include pools
--include shares

local RANKS = 4  -- within a priority
local TREES = {K.turns, K.idle_turns}
local ORDER_RANGE = 2 ^ 42
local NEVER_SHED = -200 * ORDER_RANGE

-- A job that needs a certain context cannot wait with its group, whose models may differ in that.
local function lane_name(job)
  local model = job.context > 0 and job.model or get_route(job.model).group
  return table.concat({
    job.priority, job.rank or 0, job.context, job.continues, job.avoid, job.only or '',
    (job.overflow or '') .. (job.hosted and 'h' or ''), job.pausable or '', job.pool, model,
  }, '|')
end

local function parse_lane(name)
  local priority, rank, context, continues, avoid, only, overflow, hosted, pausable, pool, model =
    string.match(name, '^(.-)|(.-)|(.-)|(.-)|(.-)|(.-)|(.-)(h?)|(.-)|(.-)|(.*)$')
  return {
    name = name, priority = tonumber(priority), rank = tonumber(rank), context = tonumber(context),
    continues = continues, avoid = avoid, only = only ~= '' and only or nil, overflow = tonumber(overflow),
    hosted = hosted ~= '', pausable = pausable ~= '' and pausable or nil, pool = pool, model = model,
  }
end

-- The lower, the sooner. `wish` is a job or a lane.
local function standing(wish)
  return 0 - (wish.priority * RANKS + (wish.rank or 0))
end

-- A *place* is a job, or anything else with its lane, share, client, user, pool, priority and rank.
-- Returns, by level, the sorted set that it is in, and as which member. Level 0 is the pool, and level 4 the line.
local function path_of(place)
  local in_share = place.lane .. '|' .. place.share
  local in_client = in_share .. '|' .. place.client
  return {[0] = place.pool, place.lane, in_share, in_client, in_client .. '|' .. place.user},
    {[0] = place.lane, place.share, place.client, place.user}
end

local function attach(tree, place, level)
  local sets, members = path_of(place)
  for at = level, 0, -1 do
    if call('ZADD', tree .. sets[at], at > 0 and counter(place, at) or standing(place), members[at]) == 0 then return end
  end
end

local function detach(tree, place, level)
  local sets, members = path_of(place)
  for at = level, 0, -1 do
    if call('ZREM', tree .. sets[at], members[at]) == 0 or call('EXISTS', tree .. sets[at]) == 1 then return end
  end
end

local function lanes_key(job)
  return K.lanes_of .. contest_of(job) .. '|' .. job.share
end

-- Writes a changed counter into every lane of the contest in which the job's share waits.
local function spread_counter(job, level)
  local place, served = {pool = job.pool, share = job.share, client = job.client, user = job.user}, counter(job, level)
  for _, lane in ipairs(get_client(job.share).waiting > 0 and call('HKEYS', lanes_key(job)) or {}) do
    place.lane = lane
    local sets, members = path_of(place)
    for _, tree in ipairs(TREES) do call('ZADD', tree .. sets[level], 'XX', served, members[level]) end
  end
end

-- Brings the job's cost up to `total`. A total, unlike an increment, is safe to apply twice.
local function charge(job, total)
  local cost = total - job.charged
  job.charged = total
  if cost == 0 or state.waiting == 0 or not is_contest_on(job) then return end
  for level = 1, 3 do
    if is_contested(job, level) then
      add_to_counter(job, level, cost)
      spread_counter(job, level)
    end
  end
end

local function is_sheddable(job)
  return not (job.background or job.rank or job.resumed)
end

-- Ranks the owner of the list `jobs` in `crowd`: by its lowest priority, then by how many it has waiting.
local function rank_in_crowd(crowd, member, jobs, job, step)
  if step > 0 then
    call('ZADD', jobs, (is_sheddable(job) and -job.priority * ORDER_RANGE or NEVER_SHED) + job.seq % ORDER_RANGE, job.id)
  else
    call('ZREM', jobs, job.id)
  end
  local last = tonumber(call('ZRANGE', jobs, -1, -1, 'WITHSCORES')[2])
  if last then
    call('ZADD', crowd, math.floor(last / ORDER_RANGE) * ORDER_RANGE + call('ZCARD', jobs), member)
  else
    call('ZREM', crowd, member)
  end
end

local function count_field(key, field, step)
  if call('HINCRBY', key, field, step) == 0 then call('HDEL', key, field) end
end

local function count_waiting(job, step)
  for _, record in pairs(records_of(job)) do
    record.waiting, record.bytes = record.waiting + step, record.bytes + step * job.bytes
  end
  state.waiting, state.bytes, state_changed = state.waiting + step, state.bytes + step * job.bytes, true
  if job.pausable then state.pausable = state.pausable + step end
  if job.background then
    state.background, state.background_bytes = state.background + step, state.background_bytes + step * job.bytes
  end
  rank_in_crowd(K.crowd, job.client, K.waiting_of .. job.client, job, step)
  rank_in_crowd(K.crowd_of .. job.client, job.user, K.waiting_of .. job.client .. '|' .. job.user, job, step)
  if step > 0 then
    call('ZADD', K.waiting_for .. job.model, -job.priority * ORDER_RANGE + job.submitted, job.id)
  else
    call('ZREM', K.waiting_for .. job.model, job.id)
  end
  if job.only then call(step > 0 and 'SADD' or 'SREM', K.held_for .. job.only, job.id) end
  count_field(K.lanes .. job.pool, job.lane, step)
  count_field(lanes_key(job), job.lane, step)
end

local function enter_lane(job, is_new)
  job.lane = lane_name(job)
  local sets, members = path_of(job)
  for level = 1, is_new and 3 or 0 do
    if is_contested(job, level) and not call('ZSCORE', K.turns .. sets[level], members[level]) then
      lift(job, level, K.turns .. sets[level])
      spread_counter(job, level)
    end
  end
  -- A paused job goes back ahead of the others in its line.
  call('ZADD', K.line .. sets[4], job.seq - (job.resumed and ORDER_RANGE or 0), job.id)
  for _, tree in ipairs(TREES) do attach(tree, job, 3) end
  count_waiting(job, 1)
  save_job(job)
end

local function leave_lane(job)
  local line = K.line .. path_of(job)[4]
  call('ZREM', line, job.id)
  if call('EXISTS', line) == 0 then
    for _, tree in ipairs(TREES) do detach(tree, job, 3) end
  end
  count_waiting(job, -1)
end

local function enqueue(job)
  job.pool = get_route(job.model).pool
  count_in_contest(job, 1)
  enter_lane(job, true)
end

local function dequeue(job)
  leave_lane(job)
  count_in_contest(job, -1)
end

-- Puts a waiting job into the lane that its needs, with `changes` (false removes one), now call for. It keeps its place.
local function move(job, changes)
  local has_new_pool = job.pool ~= get_route(job.model).pool
  if has_new_pool then dequeue(job) else leave_lane(job) end
  for field, value in pairs(changes) do job[field] = value or nil end
  if has_new_pool then enqueue(job) else enter_lane(job, false) end
end
