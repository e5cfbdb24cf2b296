-- Clients and backends are read once per script, and written back by commit().
--include base

local IDLE_CLIENT_MS = 600000
local NO_STATE = '{"seq":0,"waiting":0,"bytes":0,"pausable":0,"background":0,"background_bytes":0}'

local state = cjson.decode(call('GET', K.state) or NO_STATE)
local clients, backends, changed_backends = {}, {}, {}
local state_changed = false

local function next_seq()
  state.seq, state_changed = state.seq + 1, true
  return state.seq
end

-- The record of a share, a client or a client's user. `runs` counts its running jobs by pool and by contest.
local function get_client(id)
  if not clients[id] then
    local stored = call('GET', K.client .. id)
    clients[id] = stored and cjson.decode(stored) or {running = 0, waiting = 0, bytes = 0, runs = {}, gates = {}}
  end
  return clients[id]
end

-- A person is a client's user, or else the client itself.
local function person_id(job)
  return job.user == '' and job.client or job.client .. '|' .. job.user
end

-- The records in which a job counts, each once, by id.
local function records_of(job)
  local person = person_id(job)
  return {[job.share] = get_client(job.share), [job.client] = get_client(job.client), [person] = get_client(person)}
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
    elseif client.window_end and client.window_end > now() then  -- with an expiry, Redis might evict its count
      call('SET', K.client .. id, cjson.encode(client))
      call('ZADD', K.rate_ends, client.window_end, id)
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
