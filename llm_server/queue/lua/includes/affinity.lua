-- Which backends have seen each prefix. Two generations of one hash bound the entries in number and in age.
-- An entry is how many prompts have parted ways there, then its backends, the latest first.
--include room

local GENERATION_ENTRIES, GENERATION_MS = 50000, 900000
local MOST_HOLDERS = 8  -- a prefix that so many backends have counts as everybody's
local SHARED_AFTER_FORKS, WORTH_SHARING_BYTES = 2, 512
local WORTH_WAITING_BYTES, BYTES_PER_MS_OF_WAIT = 2048, 4
local TRAFFIC_HALF_LIFE = 256  -- in jobs

local function store_prefixes(entries)
  local left = call('PTTL', K.warm)
  if left > 0 and (left < GENERATION_MS or call('HLEN', K.warm) > GENERATION_ENTRIES) then
    call('UNLINK', K.warm_before)
    call('RENAME', K.warm, K.warm_before)
  end
  call('HSET', K.warm, unpack(entries))
  call('PEXPIRE', K.warm, 2 * GENERATION_MS, 'NX')
end

local prefixes_of = {}

-- The entries of the job's known prefixes, by index, with `longest` the last such index.
local function read_prefixes(job)
  if prefixes_of[job] then return prefixes_of[job] end
  local known = {}
  local recent, older = call('HMGET', K.warm, unpack(job.hashes)), call('HMGET', K.warm_before, unpack(job.hashes))
  for index = 1, #job.hashes do
    local entry = recent[index] or older[index]
    if entry then
      local forks, holders = string.match(entry, '^(%d+)( .*)$')
      known[index], known.longest = {forks = tonumber(forks), holders = holders}, index
    end
  end
  prefixes_of[job] = known
  return known
end

local function holders_of(entry)
  local ids = {}
  for id in string.gmatch(entry.holders, '%S+') do ids[#ids + 1] = id end
  return ids
end

local function holds(entry, backend)
  return string.find(entry.holders, ' ' .. backend.id .. ' ', 1, true)
end

-- Whether a known prefix is an opening that many prompts share, rather than one conversation.
local function is_shared(job, index)
  return read_prefixes(job)[index].forks >= SHARED_AFTER_FORKS or job.sizes[index] <= (job.opening or 0)
end

-- How many conversations have lately begun on a backend.
local function recent_traffic(backend)
  return (backend.traffic or 0) * 0.5 ^ ((state.seq - (backend.traffic_at or 0)) / TRAFFIC_HALF_LIFE)
end

local function cached_bytes(job, backend)
  local known = read_prefixes(job)
  for index = known.longest or 0, 1, -1 do
    if known[index] and (holds(known[index], backend) or #holders_of(known[index]) >= MOST_HOLDERS) then
      return job.sizes[index]
    end
  end
  return 0
end

local function share_in_use(backend)
  return backend.busy / backend.slots
end

-- The least busy backend with the longest known prefix of the job, and how many bytes it has more than `free`.
-- An opening that many prompts share is not followed for little, nor to backends that draw far more than `free`.
local function find_warm_backend(job, free)
  local known = read_prefixes(job)
  for index = known.longest or 0, 1, -1 do
    local entry, warm, most_traffic = known[index], nil, 0
    for _, id in ipairs(entry and holders_of(entry) or {}) do
      local backend = get_backend(id)
      if backend and is_available(backend) and not backend.overflow and suits(backend, job) then
        most_traffic = math.max(most_traffic, recent_traffic(backend))
        if not warm or share_in_use(backend) < share_in_use(warm) then warm = backend end
      end
    end
    if warm then
      local gain = job.sizes[index] - cached_bytes(job, free)
      local is_lopsided = gain < WORTH_SHARING_BYTES or most_traffic > 2 * recent_traffic(free)
      if gain <= 0 or (is_lopsided and is_shared(job, index)) then return nil end
      return warm, gain
    end
  end
end

-- Returns the backend to use in place of `free`, if any, and for how many ms to wait for it if it is full.
local function prefer_warm(job, free, is_idle)
  if free.overflow then return nil end
  local warm, gain = job.resumed and get_backend(job.resumed), job.bytes
  if not (warm and is_available(warm) and suits(warm, job)) then
    if not job.hashes then return nil end
    warm, gain = find_warm_backend(job, free)
    if not warm then return nil end
  end
  local is_large = gain >= WORTH_WAITING_BYTES
  if warm.busy < usable_slots(warm, job, is_idle) then
    return (is_large or share_in_use(warm) <= share_in_use(free) + 0.5) and warm or nil
  end
  if is_large and (job.warm_wait_ms or 0) > 0 and call('SCARD', K.held_for .. warm.id) < warm.slots then
    return warm, math.min(job.warm_wait_ms, math.floor(gain / BYTES_PER_MS_OF_WAIT))
  end
end

-- Returns whether the job carries on a conversation that this backend has.
local function remember_prefixes(job, backend)
  local known, entries = read_prefixes(job), {}
  local longest = known[known.longest]
  for index, hash in ipairs(job.hashes) do
    local entry = known[index] or {forks = 0, holders = ' '}
    if entry == longest or not holds(entry, backend) then
      local ids = holders_of(entry)
      if not holds(entry, backend) then table.insert(ids, 1, backend.id) end
      local forks = entry.forks + (entry == longest and index < #job.hashes and 1 or 0)
      entries[#entries + 1] = hash
      entries[#entries + 1] = forks .. ' ' .. table.concat(ids, ' ', 1, math.min(#ids, MOST_HOLDERS)) .. ' '
    end
  end
  store_prefixes(entries)
  local carries_on = longest and holds(longest, backend) and not is_shared(job, known.longest)
  if not carries_on then backend.traffic, backend.traffic_at = recent_traffic(backend) + 1, state.seq end
  return carries_on
end
