-- The waiting jobs. A lane holds jobs that the same backends can take, so its head never blocks a job that
-- could run. In a lane, clients take turns by their counters, then a client's users, then jobs by arrival.
--include state

local SHED_RANGE = 2 ^ 40

local function lane_name(job)
  return table.concat({job.priority, job.context, job.continues, job.avoid, job.only or '', job.model}, '|')
end

local function parse_lane(name)
  local priority, context, continues, avoid, only, model = string.match(name, '^(.-)|(.-)|(.-)|(.-)|(.-)|(.*)$')
  return {
    name = name, priority = tonumber(priority), context = tonumber(context), continues = continues,
    avoid = avoid, only = only ~= '' and only or nil, model = model,
  }
end

local function user_turns_key(job)
  return K.user_turns .. job.lane .. '|' .. job.client
end

local function line_key(lane, client_id, user)
  return K.line .. lane .. '|' .. client_id .. '|' .. user
end

local function get_user(job)
  return job.user ~= '' and get_client(job.client .. '|' .. job.user)
end

local function is_below_limit(client)
  return not client.limit or client.running < client.limit
end

-- Brings the client's entries up to date with its counter and its running count.
local function refresh_client(id)
  local client = get_client(id)
  if client.waiting == 0 then return end
  for _, lane in ipairs(call('SMEMBERS', K.lanes_of .. id)) do
    if is_below_limit(client) then
      call('ZADD', K.turns .. lane, client.served, id)
    else
      call('ZREM', K.turns .. lane, id)
    end
    if client.running == 0 then
      call('ZADD', K.idle_turns .. lane, client.served, id)
    else
      call('ZREM', K.idle_turns .. lane, id)
    end
  end
end

-- Brings the job's cost up to `total`. A total, unlike an increment, is safe to apply twice.
local function charge(job, total)
  local client, user = get_client(job.client), get_user(job)
  local cost = total - job.charged
  job.charged = total
  client.served = math.max(0, client.served + cost / client.weight)
  if user then
    user.served = math.max(0, user.served + cost)
    call('ZADD', user_turns_key(job), 'XX', user.served, job.user)
  end
  refresh_client(job.client)
end

-- Someone who joins a set of turns starts no lower than its lowest member, and a hair behind those already there.
local function lift(record, turns, fallback)
  local lowest = tonumber(call('ZRANGE', turns, 0, 0, 'WITHSCORES')[2])
  local floor = lowest and lowest + call('ZCARD', turns) * 1e-5 or fallback
  record.served = math.max(record.served, floor)
end

-- Where nobody is waiting to compare with, a newcomer starts level with those last served on the same backends.
local function raise_floors(job, backend)
  local client, user = get_client(job.client), get_user(job)
  for model in pairs(backend.contexts) do
    call('ZADD', K.floors, 'GT', client.served, job.priority .. '|' .. model)
  end
  if user then client.user_floor = math.max(client.user_floor or 0, user.served) end
end

local function count_waiting(job, step)
  local client = get_client(job.client)
  client.waiting, client.bytes = client.waiting + step, client.bytes + step * job.bytes
  state.waiting, state.bytes, state_changed = state.waiting + step, state.bytes + step * job.bytes, true
  local last = tonumber(call('ZRANGE', K.waiting_of .. job.client, -1, -1, 'WITHSCORES')[2])
  if last then
    call('ZADD', K.crowd, math.floor(last / SHED_RANGE) * SHED_RANGE + client.waiting, job.client)
  else
    call('ZREM', K.crowd, job.client)
  end
end

local function enqueue(job, is_new)
  if state.waiting == 0 then state.era = state.era + 1 end
  job.lane = lane_name(job)
  local client, user = get_client(job.client), get_user(job)
  if call('SADD', K.lanes_of .. job.client, job.lane) == 1 and is_new then
    lift(client, K.turns .. job.lane, tonumber(call('ZSCORE', K.floors, job.priority .. '|' .. job.model)) or 0)
  end
  if user and is_new and not call('ZSCORE', user_turns_key(job), job.user) then
    lift(user, user_turns_key(job), client.user_floor or 0)
  end
  call('ZADD', user_turns_key(job), user and user.served or 0, job.user)
  call('ZADD', line_key(job.lane, job.client, job.user), job.seq, job.id)
  call('ZADD', K.waiting_of .. job.client, -job.priority * SHED_RANGE + job.seq % SHED_RANGE, job.id)
  call('HINCRBY', K.lanes .. job.model, job.lane, 1)
  if job.only then call('SADD', K.held_for .. job.only, job.id) end
  count_waiting(job, 1)
  refresh_client(job.client)
  save_job(job)
end

local function dequeue(job)
  local line = line_key(job.lane, job.client, job.user)
  call('ZREM', line, job.id)
  if call('EXISTS', line) == 0 then
    call('ZREM', user_turns_key(job), job.user)
    if call('EXISTS', user_turns_key(job)) == 0 then
      call('SREM', K.lanes_of .. job.client, job.lane)
      call('ZREM', K.turns .. job.lane, job.client)
      call('ZREM', K.idle_turns .. job.lane, job.client)
    end
  end
  call('ZREM', K.waiting_of .. job.client, job.id)
  if call('HINCRBY', K.lanes .. job.model, job.lane, -1) == 0 then
    call('HDEL', K.lanes .. job.model, job.lane)
  end
  if job.only then call('SREM', K.held_for .. job.only, job.id) end
  count_waiting(job, -1)
  if state.waiting == 0 then call('DEL', K.floors) end
end
