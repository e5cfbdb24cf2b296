-- Which free slots a job may take. Reserved slots and the spare slot are for people with nothing running.
--include backends

local COMPANY_MS = 900000

local visits = {}

-- The last person who used a pool, and until when somebody else counts as a recent user too.
local function get_visit(pool)
  visits[pool] = visits[pool] or cjson.decode(call('GET', K.visit .. pool) or '{"at":0,"shared_until":0}')
  return visits[pool]
end

local function note_visit(job)
  local visit, person = get_visit(job.pool), person_id(job)
  if job.background or (visit.person == person and now() - visit.at < 1000) then return end
  if visit.person and visit.person ~= person then visit.shared_until = visit.at + COMPANY_MS end
  visit.person, visit.at = person, now()
  call('SET', K.visit .. job.pool, cjson.encode(visit), 'PX', COMPANY_MS)
end

local function could_pause(wish, backend)
  return not backend.overflow and (wish.pausable == 'afresh' or backend.continues[wish.pausable or ''])
end

-- A job that could be asked to give it back may have the spare slot. So may one for which the admin has reserved it.
local function may_borrow_spare(wish, backend)
  if backend.reserved > 0 and wish.priority > 0 then return true end
  return wish.pausable == 'afresh' or (could_pause(wish, backend) and (backend.keeps_jobs_until or 0) < now())
end

-- Whether the pool's last slot is kept from a wish, once only `pausable` of its running jobs could be paused.
local function must_leave_spare(wish, pausable)
  if pausable > 0 or get_visit(wish.pool).shared_until < now() then return false end
  local middle = math.floor(call('ZCARD', K.running .. wish.pool) / 2)
  local usual_priority = tonumber(call('ZRANGE', K.running .. wish.pool, middle, middle, 'WITHSCORES')[2])
  return usual_priority ~= nil and wish.priority <= usual_priority
end

-- A wish without a model stands for any lane of its priority.
local function is_only_spare_left(open, wish)
  local free = 0
  for _, id in ipairs(open) do
    local backend = get_backend(id)
    local offer = not wish.model and {} or get_offer(backend, wish.model)
    if offer and not offer.withheld and not backend.overflow then free = free + backend.slots - backend.busy end
    if free > 1 then return false end
  end
  return free == 1 and must_leave_spare(wish, call('ZCARD', K.pausable .. wish.pool))
end

local function usable_slots(backend, wish, is_idle)
  return backend.slots - ((is_idle or wish.priority > 0) and 0 or backend.reserved)
end

-- The first of the `open` backends that may take the wish. One that would have to load the model comes later.
local function find_room(open, wish, is_idle)
  local is_spare, unloaded = not is_idle and is_only_spare_left(open, wish), nil
  for _, id in ipairs(open) do
    local backend = get_backend(id)
    if backend.busy < usable_slots(backend, wish, is_idle) and (not wish.model or suits(backend, wish)) then
      if backend.overflow then return unloaded or backend end
      if not is_spare or may_borrow_spare(wish, backend) then
        if not (wish.model and get_offer(backend, wish.model).unloaded) then return backend end
        unloaded = unloaded or backend
      end
    end
  end
  return unloaded
end
