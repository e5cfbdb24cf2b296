-- The clock, leases and inboxes.

local call = redis.call

local clock
local function now()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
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
