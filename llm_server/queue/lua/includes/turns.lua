-- Whose turn it is in a lane. Someone who may not start a job is taken out of the tree when their turn comes, and is
-- *parked* behind a gate until that changes. So neither event costs work for every lane in which they wait.
--include lanes

local LIMIT = '#'  -- the gate of a running limit. Any other is a pool in which the person must have nothing running

local opened = {}  -- gates that may have opened in this script: key -> {record, gate}

local function is_open(record, gate)
  if gate == LIMIT then return not record.limit or record.running < record.limit end
  return not record.runs[gate]
end

local function is_below_limits(job)
  return is_open(get_client(job.client), LIMIT) and is_open(get_client(person_id(job)), LIMIT)
end

local function is_idle(job)
  return is_open(get_client(person_id(job)), job.pool)
end

local function park(tree, place, level, id, gate)
  detach(tree, place, level)
  get_client(id).gates[gate] = true
  local entry = cjson.encode({tree, level, place.lane, place.share, place.client, place.user})
  call('ZADD', K.parked .. id .. ' ' .. gate, standing(place), entry)
end

local function place_in(lane, share, client, user)
  return {
    lane = lane.name, pool = lane.pool, priority = lane.priority, rank = lane.rank,
    share = share, client = client, user = user,
  }
end

-- The next job of a lane: its place, with `id`, `seq` and `served`.
local function head_of_lane(tree, lane)
  while true do
    local first = call('ZRANGE', tree .. lane.name, 0, 0, 'WITHSCORES')
    if not first[1] then return nil end
    local in_share = tree .. lane.name .. '|' .. first[1]
    local client = call('ZRANGE', in_share, 0, 0)[1]
    local head = place_in(lane, first[1], client, call('ZRANGE', in_share .. '|' .. client, 0, 0)[1])
    if not is_open(get_client(client), LIMIT) then
      park(tree, head, 2, client, LIMIT)
    elseif not is_below_limits(head) then
      park(tree, head, 3, person_id(head), LIMIT)
    elseif tree == K.idle_turns and not is_idle(head) then
      park(tree, head, 3, person_id(head), lane.pool)
    else
      local oldest = call('ZRANGE', K.line .. path_of(head)[4], 0, 0, 'WITHSCORES')
      head.id, head.seq, head.served = oldest[1], tonumber(oldest[2]), tonumber(first[2])
      return head
    end
  end
end

local function goes_before(head, other)
  if not other then return true end
  if standing(head) ~= standing(other) then return standing(head) < standing(other) end
  if head.pool == other.pool and head.served ~= other.served then return head.served < other.served end
  return head.seq < other.seq
end

-- The lanes of the next standing after `after` (nil: the first), and that standing.
local function next_lanes(tree, pool, after)
  local from = after and '(' .. after or '-inf'
  local score = call('ZRANGE', tree .. pool, from, '+inf', 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')[2]
  if not score then return nil end
  local lanes = call('ZRANGE', tree .. pool, score, score, 'BYSCORE')
  for index, name in ipairs(lanes) do lanes[index] = parse_lane(name) end
  return lanes, tonumber(score)
end

-- Call it when a job has ended, or a limit has changed.
local function try_gates(job)
  for id, record in pairs(records_of(job)) do
    for gate in pairs(record.gates) do opened[K.parked .. id .. ' ' .. gate] = {record, gate} end
  end
end

-- Brings back one parked entry that might go before `head` (nil: any), and adds its pool to `pools`.
-- Returns whether there was one.
local function unpark(head, pools)
  for key, holder in pairs(opened) do
    local record, gate = holder[1], holder[2]
    local first = is_open(record, gate) and call('ZRANGE', key, 0, 0, 'WITHSCORES')
    if first and not first[1] then
      opened[key], record.gates[gate] = nil, nil
    elseif first and (not head or tonumber(first[2]) <= standing(head)) then
      call('ZREM', key, first[1])
      local tree, level, lane, share, client, user = unpack(cjson.decode(first[1]))
      local place = place_in(parse_lane(lane), share, client, user)
      if call('EXISTS', (level == 3 and K.line or tree) .. path_of(place)[level + 1]) == 1 then
        attach(tree, place, level)
        pools[place.pool] = true
      end
      return true
    end
  end
  return false
end
