#!lua flags=allow-oom
-- Adds a front's blocks to the history, once however often they are sent, and drops what is too old or does not fit.
-- KEYS: the state, the writer's last number, then each kind's stream.
-- ARGV: this write's number, the ms and the bytes to keep, then for each kind its share of those, and a block or ''.
-- Returns 1 the first time in a day that something has been dropped for its age.
local call = redis.call
local state, writer = KEYS[1], KEYS[2]
local number, kept_ms, room = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local DAY_SECONDS, SHARE_OF_MAXMEMORY, MOST_DROPPED = 86400, 0.25, 2000

if tonumber(call('GET', writer) or 0) >= number then return 0 end
call('SET', writer, ARGV[1], 'EX', DAY_SECONDS)

local info = redis.pcall('INFO', 'memory')
local maxmemory = type(info) == 'string' and tonumber(string.match(info, 'maxmemory:(%d+)')) or 0
if maxmemory > 0 then room = math.min(room, maxmemory * SHARE_OF_MAXMEMORY) end

-- With what the stream and the allocator add to it.
local function size_of(block) return math.floor(#block * 1.2) + 32 end

-- Ids rise through all the streams together, so that a reader can merge them.
local time = call('TIME')
local ms = math.max(time[1] * 1000 + math.floor(time[2] / 1000), tonumber(call('HGET', state, 'last') or 0) + 1)
call('HSET', state, 'last', string.format('%.0f', ms))

local has_aged = false
for index = 3, #KEYS do
  local stream, share, block = KEYS[index], tonumber(ARGV[2 * index - 2]), ARGV[2 * index - 1]
  local before = tonumber(call('HGET', state, stream) or 0)
  local bytes = call('EXISTS', stream) == 1 and before or 0
  if block ~= '' then
    call('XADD', stream, string.format('%.0f-0', ms), '', block)
    bytes = bytes + size_of(block)
  end
  for _ = 1, MOST_DROPPED do
    local oldest = call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
    local is_too_old = oldest and tonumber(string.match(oldest[1], '%d+')) < ms - kept_ms
    if not (is_too_old or oldest and bytes > room * share) then break end
    call('XDEL', stream, oldest[1])
    bytes, has_aged = bytes - size_of(oldest[2][2]), has_aged or is_too_old
  end
  if bytes ~= before then call('HSET', state, stream, string.format('%.0f', bytes)) end
end

local today = tostring(math.floor(time[1] / DAY_SECONDS))
if not has_aged or call('HGET', state, 'aged') == today then return 0 end
call('HSET', state, 'aged', today)
return 1
