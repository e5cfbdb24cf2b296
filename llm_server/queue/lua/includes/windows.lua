-- What has been used of the limits that have a window, such as rates and quotas. A window begins with its first use.
--include base

local function read_window(counter)
  local ends = tonumber(call('ZSCORE', K.window_ends, counter)) or 0
  if ends <= now() then return 0, nil end
  return tonumber(call('HGET', K.used, counter)) or 0, ends
end

-- Holds a request against the windows in ARGV, from `first` on. Each is its counter, its amount, the least that has
-- been used of it, its length in ms, and what this request adds now. One that is over a rate adds nothing.
-- Returns {the place from 1 of the first that is used up or else 0, then for each what is used and the ms left}, and
-- what is used by counter.
local function count_in_windows(first)
  local windows, over, may_add = {}, 0, true
  for index = first, #ARGV, 5 do
    local used, ends = read_window(ARGV[index])
    local window = {counter = ARGV[index], used = math.max(used, ARGV[index + 2]), adds = tonumber(ARGV[index + 4])}
    window.ends = math.min(ends or math.huge, now() + ARGV[index + 3])  -- the clock may just have been set back
    windows[#windows + 1] = window
    if window.used >= tonumber(ARGV[index + 1]) then
      over, may_add = over > 0 and over or #windows, may_add and window.adds == 0
    end
  end
  local reply, used = {over}, {}
  for _, window in ipairs(windows) do
    used[window.counter] = window.used + (may_add and window.adds or 0)
    call('HSET', K.used, window.counter, used[window.counter])
    call('ZADD', K.window_ends, window.ends, window.counter)
    table.insert(reply, used[window.counter])
    table.insert(reply, window.ends - now())
  end
  return reply, used
end
