-- What has been used of the limits that have a window, such as rates and quotas. A window begins with its first use.
-- A token rate's use drains away instead. It is kept as how much drains in a minute, and when none will be left.
--include base

local MINUTE_MS = 60000

local function read_window(counter)
  local ends = tonumber(call('ZSCORE', K.window_ends, counter)) or 0
  if ends <= now() then return 0, nil end
  local stored = tonumber(call('HGET', K.used, counter)) or 0
  if counter:find('^token_rate ') then return stored * (ends - now()) / MINUTE_MS, ends end
  return stored, ends
end

-- Returns when the window ends.
local function write_window(counter, used, ends, drains)
  if drains > 0 then ends = now() + used * MINUTE_MS / drains end
  call('HSET', K.used, counter, drains > 0 and drains or used)
  call('ZADD', K.window_ends, ends, counter)
  return ends
end

-- Holds a request against the windows in ARGV, from `first` on. Each is its counter, its amount, the least that has
-- been used of it, its length in ms, what this request adds now, and what drains in a minute. One that is over a rate
-- adds nothing.
-- Returns {the place from 1 of the first that is used up or else 0, then for each what is used and the ms left}, and
-- what is used by counter.
local function count_in_windows(first)
  local windows, over, may_add = {}, 0, true
  for index = first, #ARGV, 6 do
    local used, ends = read_window(ARGV[index])
    local window = {counter = ARGV[index], used = math.max(used, ARGV[index + 2]), adds = tonumber(ARGV[index + 4])}
    window.ends = math.min(ends or math.huge, now() + ARGV[index + 3])  -- the clock may just have been set back
    window.drains = tonumber(ARGV[index + 5])
    windows[#windows + 1] = window
    if window.used >= tonumber(ARGV[index + 1]) then
      over, may_add = over > 0 and over or #windows, may_add and window.adds == 0
    end
  end
  local reply, used = {over}, {}
  for _, window in ipairs(windows) do
    used[window.counter] = window.used + (may_add and window.adds or 0)
    table.insert(reply, used[window.counter])
    table.insert(reply, write_window(window.counter, used[window.counter], window.ends, window.drains) - now())
  end
  return reply, used
end
