-- The counters of tokens served. A *contest* is one priority in one pool. It lasts while any job waits in it, so no
-- debt outlives a drained queue. Shares compete in it, then the clients of a share, then the users of a client.
--include state

local WAITING, FLOOR = '#', '^'  -- fields beside the counters
local MOST_CREDIT = 16384  -- how far behind the others someone may be who has been running all along
local MOST_COUNTERS = 50000

local contests = {}

local function contest_of(job)
  return job.pool .. '|' .. job.priority
end

-- The names of the three counters of a job, and of their parents.
local function counter_names(job)
  local client = job.share .. '|' .. job.client
  return {[0] = '', job.share, client, client .. '|' .. job.user}
end

local function read_counter(contest, field)
  contests[contest] = contests[contest] or {}
  local known = contests[contest]
  if known[field] == nil then known[field] = tonumber(call('HGET', K.served .. contest, field)) or false end
  return known[field]
end

local function write_counter(contest, field, value)
  if read_counter(contest, field) == value then return end
  contests[contest][field] = value
  if call('HSET', K.served .. contest, field, value) == 1 and call('HLEN', K.served .. contest) > MOST_COUNTERS then
    for _, other in ipairs(call('HRANDFIELD', K.served .. contest, 2)) do
      if other ~= WAITING and other ~= FLOOR then call('HDEL', K.served .. contest, other) end
    end
  end
end

-- Whether anyone could compete at this level: 1 for the share, 2 for the client, 3 for the user.
local function is_contested(job, level)
  return level == 1 or (level == 2 and job.share ~= job.client) or (level == 3 and get_client(job.client).has_users)
end

-- The highest counter at which any of its rivals has been served.
local function floor_of(contest, names, level)
  return read_counter(contest, FLOOR .. names[level - 1]) or 0
end

local function counter(job, level)
  if not is_contested(job, level) then return 0 end
  local contest, names = contest_of(job), counter_names(job)
  return read_counter(contest, names[level]) or floor_of(contest, names, level)
end

local function is_contest_on(job)
  return read_counter(contest_of(job), WAITING)
end

local function count_in_contest(job, step)
  local contest = contest_of(job)
  local waiting = (read_counter(contest, WAITING) or 0) + step
  if waiting > 0 then return write_counter(contest, WAITING, waiting) end
  call('UNLINK', K.served .. contest)
  contests[contest] = nil
end

local function add_to_counter(job, level, cost)
  local weight = level == 1 and get_client(job.share).weight or 1
  local served = math.max(0, counter(job, level) + cost / weight)
  write_counter(contest_of(job), counter_names(job)[level], served)
  return served
end

local function raise_floors(job)
  local contest, names = contest_of(job), counter_names(job)
  for level = 1, is_contest_on(job) and 3 or 0 do
    if counter(job, level) > floor_of(contest, names, level) then
      write_counter(contest, FLOOR .. names[level - 1], counter(job, level))
    end
  end
end

-- Idle time banks no credit: whoever joins the sorted set `rivals` starts a hair behind its lowest member, or if it
-- is empty, level with those last served. Someone with work running has not been idle, and keeps their place.
local function lift(job, level, rivals)
  local contest, names = contest_of(job), counter_names(job)
  local lowest = tonumber(call('ZRANGE', rivals, 0, 0, 'WITHSCORES')[2])
  local least = lowest and lowest + call('ZCARD', rivals) * 1e-5 or floor_of(contest, names, level)
  local record = get_client(({job.share, job.client, person_id(job)})[level])
  local own = read_counter(contest, names[level])
  if own and record.runs[contest] then least = least - MOST_CREDIT / (level == 1 and record.weight or 1) end
  write_counter(contest, names[level], math.max(own or 0, least))
end
