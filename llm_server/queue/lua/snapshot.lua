#!lua flags=no-writes
-- Reads the cluster, and estimates the place in line of some jobs.
-- ARGV: the jobs.
-- Returns {now, jobs waiting, backends, what they list, their notes, a position for each job (0: not waiting)}.
--include lanes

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

local positions = {}
for index, id in ipairs(ARGV) do
  local job = get_job(id)
  positions[index] = job and not job.daemon and position(job) or 0
end
local backends, listings = call('HVALS', K.backends), call('HGETALL', K.listings)
return {now(), state.waiting, backends, listings, call('HGETALL', K.backend_notes), positions}
