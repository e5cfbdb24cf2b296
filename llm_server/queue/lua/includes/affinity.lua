-- Which backend last saw a prefix. Two generations of one hash bound the entries in number and in age.
--include base

local GENERATION_ENTRIES, GENERATION_MS = 50000, 900000
local SHARED_AFTER_FORKS = 2
local WORTH_WAITING_BYTES, BYTES_PER_MS_OF_WAIT = 2048, 4

local function store_prefixes(entries)
  local left = call('PTTL', K.warm)
  if left > 0 and (left < GENERATION_MS or call('HLEN', K.warm) > GENERATION_ENTRIES) then
    call('UNLINK', K.warm_before)
    call('RENAME', K.warm, K.warm_before)
  end
  call('HSET', K.warm, unpack(entries))
  call('PEXPIRE', K.warm, 2 * GENERATION_MS, 'NX')
end

-- Sets job.warm, and job.hold_ms if that backend is worth a wait. Leaves in job.hashes only those to be stored.
-- A conversation extends each of its prefixes once. One that many prompts extend is a shared opening: ignore it.
local function find_warm_backend(job, sizes, longest_wait_ms)
  local hashes = job.hashes
  local recent, older = call('HMGET', K.warm, unpack(hashes)), call('HMGET', K.warm_before, unpack(hashes))
  for index = #hashes, 1, -1 do
    local entry = recent[index] or older[index]
    if entry then
      local backend_id, forks = string.match(entry, '^(%S+) (%d+)$')
      if tonumber(forks) < SHARED_AFTER_FORKS then
        job.warm = backend_id
        if sizes[index] >= WORTH_WAITING_BYTES and longest_wait_ms > 0 then
          job.hold_ms = math.min(longest_wait_ms, math.floor(sizes[index] / BYTES_PER_MS_OF_WAIT))
        end
      end
      if index < #hashes then store_prefixes({hashes[index], backend_id .. ' ' .. (forks + 1)}) end
      job.hashes = {unpack(hashes, math.min(index + 1, #hashes))}
      return
    end
  end
end

local function remember_prefixes(job, backend_id)
  local entries = {}
  for _, hash in ipairs(job.hashes) do
    entries[#entries + 1] = hash
    entries[#entries + 1] = backend_id .. ' 0'
  end
  store_prefixes(entries)
  job.hashes = nil
end
