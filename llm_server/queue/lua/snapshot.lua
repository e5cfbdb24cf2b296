#!lua flags=no-writes
-- Reads the cluster, and estimates the place in line of some jobs.
-- ARGV: the jobs.
-- Returns {now, jobs waiting, backends, their notes, a position for each job (0: not waiting)}.
--include lanes

local lanes_by_model = {}
local function lanes_of_model(model)
  if not lanes_by_model[model] then
    local lanes, stored = {}, call('HGETALL', K.lanes .. model)
    for index = 1, #stored, 2 do
      lanes[#lanes + 1] = parse_lane(stored[index])
      lanes[#lanes].size = tonumber(stored[index + 1])
    end
    lanes_by_model[model] = lanes
  end
  return lanes_by_model[model]
end

-- Behind every higher priority, and in its own lane as if clients, and then users, took strict turns.
local function position(job)
  local own_rounds = call('ZRANK', line_key(job.lane, job.client, job.user), job.id)
  local rounds = call('ZRANK', user_turns_key(job), job.user) + own_rounds * call('ZCARD', user_turns_key(job))
  local others = call('ZCARD', K.turns .. job.lane)
  local rank = call('ZRANK', K.turns .. job.lane, job.client)
  if rank then others = others - 1 end
  local not_own = -get_client(job.client).waiting
  local ahead = 0
  for _, lane in ipairs(lanes_of_model(job.model)) do
    if lane.priority > job.priority then
      ahead = ahead + lane.size
    elseif lane.name == job.lane then
      local of_others = math.min((rank or others) + rounds * others, math.max(others, not_own + lane.size))
      ahead = ahead + math.min(lane.size - 1, rounds + of_others)
    end
  end
  return ahead + 1
end

local positions = {}
for index, id in ipairs(ARGV) do
  local job = get_job(id)
  positions[index] = job and not job.daemon and position(job) or 0
end
return {now(), state.waiting, call('HVALS', K.backends), call('HGETALL', K.backend_notes), positions}
