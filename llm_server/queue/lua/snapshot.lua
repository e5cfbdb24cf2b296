#!lua flags=no-writes
-- Reads the cluster, and estimates the place in line of some jobs.
-- ARGV: the jobs.
-- Returns {now, jobs waiting, backends, what they list, their notes, a position for each job (0: not waiting),
-- and for each model in a busy pool {model, jobs that a newcomer would wait behind, 1 if it would pause a reply}}.
--include pausing

local lanes_by_pool = {}
local function lanes_of_pool(pool)
  if not lanes_by_pool[pool] then
    local lanes, stored = {}, call('HGETALL', K.lanes .. pool)
    for index = 1, #stored, 2 do
      lanes[#lanes + 1] = parse_lane(stored[index])
      lanes[#lanes].size = tonumber(stored[index + 1])
    end
    lanes_by_pool[pool] = lanes
  end
  return lanes_by_pool[pool]
end

-- Behind every higher priority in its pool, and in its own lane as if users, clients and shares took strict turns.
local function position(job)
  local sets, members = path_of(job)
  local ahead = call('ZRANK', K.line .. sets[4], job.id)
  local own_size = tonumber(call('HGET', lanes_key(job), job.lane))
  local size = tonumber(call('HGET', K.lanes .. job.pool, job.lane))
  for level = 3, 1, -1 do
    local rank = call('ZRANK', K.turns .. sets[level], members[level])
    local others = call('ZCARD', K.turns .. sets[level]) - (rank and 1 or 0)
    local most = level == 1 and size - own_size or own_size - 1 - ahead
    ahead = ahead + math.min((rank or others) + ahead * others, most)
  end
  for _, lane in ipairs(lanes_of_pool(job.pool)) do
    if standing(lane) < standing(job) then ahead = ahead + lane.size end
  end
  return ahead + 1
end

-- For someone with nothing running, at priority 0.
local candidates_by_pool = {}
local function outlook(model, pool)
  local newcomer = {
    share = '', client = '', user = '', priority = 0, pool = pool, model = model, context = 0, avoid = '', continues = '',
  }
  local function waiting_from(priority)
    return call('ZCOUNT', K.waiting_for .. model, '-inf', (1 - priority) * ORDER_RANGE - 1)
  end
  candidates_by_pool[pool] = candidates_by_pool[pool] or candidates_in(pool)
  return {model, waiting_from(0), waiting_from(1) == 0 and victim_for(newcomer, candidates_by_pool[pool]) and 1 or 0}
end

local outlooks = {}
for _, model in ipairs(call('HKEYS', K.routes)) do
  local pool = get_route(model).pool
  if call('EXISTS', K.running .. pool, K.lanes .. pool) > 0 then outlooks[#outlooks + 1] = outlook(model, pool) end
end

local positions = {}
for index, id in ipairs(ARGV) do
  local job = get_job(id)
  positions[index] = job and not job.daemon and position(job) or 0
end
local backends, listings = call('HVALS', K.backends), call('HGETALL', K.listings)
return {now(), state.waiting, backends, listings, call('HGETALL', K.backend_notes), positions, outlooks}
