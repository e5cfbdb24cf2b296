-- Clients and backends are read once per script, and written back by commit().
--include base

local IDLE_CLIENT_MS = 600000

local state = cjson.decode(call('GET', K.state) or '{"era":0,"seq":0,"waiting":0,"bytes":0}')
local clients, backends, changed_backends = {}, {}, {}
local state_changed = false

local function next_seq()
  state.seq, state_changed = state.seq + 1, true
  return state.seq
end

-- Counters count within an era, which starts when a first job has to wait. So no debt outlives a drained queue.
local function get_client(id)
  local client = clients[id]
  if not client then
    local stored = call('GET', K.client .. id)
    client = stored and cjson.decode(stored) or {running = 0, waiting = 0, bytes = 0, weight = 1}
    clients[id] = client
  end
  if client.era ~= state.era then
    client.era, client.served, client.user_floor = state.era, 0, nil
  end
  return client
end

local function get_backend(id)
  if backends[id] == nil then
    local stored = call('HGET', K.backends, id)
    backends[id] = stored and cjson.decode(stored)
  end
  return backends[id]
end

local function get_job(id)
  local stored = call('HGET', K.jobs, id)
  return stored and cjson.decode(stored)
end

local function save_job(job)
  call('HSET', K.jobs, job.id, cjson.encode(job))
end

local function commit()
  for id, client in pairs(clients) do
    if client.running + client.waiting > 0 then
      call('SET', K.client .. id, cjson.encode(client))
    else
      call('SET', K.client .. id, cjson.encode(client), 'PX', IDLE_CLIENT_MS)
    end
  end
  for id, backend in pairs(changed_backends) do
    if backend.removed and backend.busy == 0 then
      call('HDEL', K.backends, id)
      call('HDEL', K.backend_notes, id)
    else
      call('HSET', K.backends, id, cjson.encode(backend))
    end
  end
  if state_changed then
    call('SET', K.state, cjson.encode(state))
  end
end
