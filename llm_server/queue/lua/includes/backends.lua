-- Which backends have a free slot.
--include state

local SEQ_RANGE = 2 ^ 40

local function is_available(backend)
  return backend.owner and backend.up and not backend.drained
end

-- Lowest share in use first, then the one that has gone longest without a new conversation.
-- One that would have to load the model comes last.
local function refresh_backend(backend)
  changed_backends[backend.id] = backend
  local is_open = is_available(backend) and backend.busy < backend.slots
  for model in pairs(backend.contexts) do
    if is_open and not backend.withheld[model] then
      local rank = math.floor(1000 * backend.busy / backend.slots) + (backend.unloaded[model] and 1000 or 0)
      call('ZADD', K.open .. model, rank * SEQ_RANGE + backend.last_new % SEQ_RANGE, backend.id)
    else
      call('ZREM', K.open .. model, backend.id)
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

local function add_models(models, backend)
  for model in pairs(backend.contexts) do
    models[model] = true
  end
  return models
end
