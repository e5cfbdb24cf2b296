-- Which backends have a free slot, and which would do for a job.
--include pools

local SEQ_RANGE = 2 ^ 40

local function is_available(backend)
  return backend.owner and backend.up and not backend.drained
end

-- `wish` is a job or a lane: they name their needs alike. A context of 0 is unknown, and fits anything.
local function fits(backend, wish)
  local offer = get_offer(backend, wish.model)
  return offer and (offer.context == 0 or offer.context >= wish.context) and backend.id ~= wish.avoid
    and (not wish.only or wish.only == backend.id) and (wish.continues == '' or backend.continues[wish.continues])
    and (not backend.overflow or (wish.overflow and wish.overflow >= backend.overflow))
    and (not backend.hosted or wish.hosted)
end

local function suits(backend, wish)
  return fits(backend, wish) and not get_offer(backend, wish.model).withheld
end

-- Lowest share in use first, then the one that has gone longest without a new conversation. Overflow comes last.
local function refresh_backend(backend)
  changed_backends[backend.id] = backend
  local is_open = is_available(backend) and backend.busy < backend.slots
  for _, pool in ipairs(backend.pools) do
    if is_open then
      local rank = math.floor(1000 * backend.busy / backend.slots) + (backend.overflow and 1000 or 0)
      call('ZADD', K.open .. pool, rank * SEQ_RANGE + backend.last_new % SEQ_RANGE, backend.id)
    else
      call('ZREM', K.open .. pool, backend.id)
    end
  end
end

-- Sets one of the fields that decide availability, and notes when an outage began.
local function set_availability(backend, field, value)
  local was_available = is_available(backend)
  backend[field] = value
  if was_available and not is_available(backend) then
    backend.down_since = now()
  end
  refresh_backend(backend)
end

local function set_listing(backend, listing)
  if not store_listing(backend.id, listing) then return end
  local pools_of = regroup()
  pools_of[backend.id] = pools_of[backend.id] or {}
  for id, pools in pairs(pools_of) do
    local other = get_backend(id)
    if table.concat(other.pools, '|') ~= table.concat(pools, '|') then
      for _, pool in ipairs(other.pools) do call('ZREM', K.open .. pool, id) end
      other.pools = pools
      refresh_backend(other)
    end
  end
end

-- Its record stays until its last job has ended.
local function remove_backend(backend)
  backend.removed, changed_backends[backend.id] = true, backend
  set_listing(backend, nil)
end

local function add_pools(pools, backend)
  for _, pool in ipairs(backend.pools) do pools[pool] = true end
  return pools
end
