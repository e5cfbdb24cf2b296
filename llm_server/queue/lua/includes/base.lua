-- The clock, leases and inboxes.

local call = redis.call

local function wall_clock()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- In ms. It never runs backwards, so that setting the clock back lengthens no lease and no rate window.
local clock, set_back
local function now()
  if not clock then
    local latest, before = string.match(call('GET', K.clock) or '0 0', '^(%d+) (%d+)$')
    local wall = wall_clock()
    clock = math.max(wall + before, latest)
    set_back = clock - wall
  end
  return clock
end

local function save_clock()
  now()
  call('SET', K.clock, string.format('%.0f %.0f', clock, set_back))
end

-- A lease of 0 is being swept.
local function has_lease(process)
  return (tonumber(call('ZSCORE', K.leases, process)) or 0) > 0
end

local function no_lease()
  return redis.error_reply('NOLEASE this process was swept, or Redis lost its data')
end

-- NOMKSTREAM: the inbox of a swept process must stay gone.
local function tell(process, kind, job_id, data)
  call('XADD', K.inbox .. process, 'NOMKSTREAM', '*', kind .. ' ' .. job_id .. ' 0', data or '')
end

local function tell_everyone(kind, data)
  for _, process in ipairs(call('ZRANGE', K.leases, 0, -1)) do
    tell(process, kind, '-', data)
  end
end

-- Without a leader there is nobody to tell. The next one reads the state itself.
local leader
local function tell_leader(kind, job_id, data)
  if leader == nil then leader = string.match(call('GET', K.leader) or '', '^%S+') or false end
  if leader then tell(leader, kind, job_id, data) end
  return leader
end

local function add_to_count(key, field, step)
  local count = call('HINCRBY', key, field, step)
  if count == 0 then call('HDEL', key, field) end
  return count
end
