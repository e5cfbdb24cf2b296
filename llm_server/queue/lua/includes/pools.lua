-- Which backend offers which model, and the pools that follow from it.
-- Models that share a backend or a device form a *pool*. Those that exactly the same backends serve form a *group*,
-- and wait together. Each is named after its first model, so the work per job does not grow with the number of models.
--include state

local routes, offers = {}, {}

-- {pool, group, has_choice (of backends)}. A model that nobody lists is on its own.
local function get_route(model)
  if not routes[model] then
    local stored = call('HGET', K.routes, model)
    routes[model] = stored and cjson.decode(stored) or {pool = model, group = model}
  end
  return routes[model]
end

-- {context, withheld, unloaded}, or false if the backend does not list the model.
local function get_offer(backend, model)
  local field = backend.id .. '|' .. model
  if offers[field] == nil then
    local stored = call('HGET', K.offers, field)
    offers[field] = stored and cjson.decode(stored)
  end
  return offers[field]
end

local function sorted_keys(map)
  local keys = {}
  for key in pairs(map) do keys[#keys + 1] = key end
  table.sort(keys)
  return keys
end

-- For each model, a text that is equal where the same backends would take its jobs.
local function signatures_of(listings)
  local signatures = {}
  for _, id in ipairs(sorted_keys(listings)) do
    local listing = listings[id]
    for model in pairs(listing.contexts) do
      signatures[model] = signatures[model] or {}
      table.insert(signatures[model], id .. (listing.withheld[model] and '-' or listing.unloaded[model] and '?' or '+'))
    end
  end
  return signatures
end

-- Returns a function from a model to a name that its whole pool shares. An overflow backend joins no two pools.
local function link_models(listings)
  local parents, is_served_here = {}, {}
  local function root(node)
    while parents[node] do node = parents[node] end
    return node
  end
  local function link(node, other)
    node, other = root(node), root(other)
    if node ~= other then parents[node] = other end
  end
  for id, listing in pairs(listings) do
    if not listing.is_overflow then
      for model in pairs(listing.contexts) do
        is_served_here[model] = true
        link('backend ' .. id, model)
      end
      for _, device in ipairs(listing.devices) do link('device ' .. device, 'backend ' .. id) end
    end
  end
  for id, listing in pairs(listings) do
    for model in pairs(listing.is_overflow and listing.contexts or {}) do
      if not is_served_here[model] then link(model, 'backend ' .. id) end
    end
  end
  return root
end

local function routes_for(listings)
  local signatures, root = signatures_of(listings), link_models(listings)
  local found, pools, groups = {}, {}, {}
  for _, model in ipairs(sorted_keys(signatures)) do
    local linked = root(model)
    local signature = linked .. ' ' .. table.concat(signatures[model])
    pools[linked], groups[signature] = pools[linked] or model, groups[signature] or model
    found[model] = {pool = pools[linked], group = groups[signature], has_choice = #signatures[model] > 1}
  end
  return found
end

-- A job whose model has moved to another pool or group is a *stray*, until a match has moved it too.
local function set_route(model, route)
  local old, new = get_route(model), route or {pool = model, group = model}
  if (old.pool ~= new.pool or old.group ~= new.group) and call('EXISTS', K.waiting_for .. model) == 1 then
    call('ZUNIONSTORE', K.strays, 2, K.strays, K.waiting_for .. model, 'AGGREGATE', 'MIN')
    state.has_strays, state_changed = true, true
  end
  routes[model] = new
  if route then call('HSET', K.routes, model, cjson.encode(route)) else call('HDEL', K.routes, model) end
end

-- Works out every route anew. Returns the pools of each backend that lists any model.
local function regroup()
  local stored, listings = call('HGETALL', K.listings), {}
  for index = 1, #stored, 2 do listings[stored[index]] = cjson.decode(stored[index + 1]) end
  local found, pools_of = routes_for(listings), {}
  for _, model in ipairs(call('HKEYS', K.routes)) do
    if not found[model] then set_route(model, nil) end
  end
  for model, route in pairs(found) do set_route(model, route) end
  for id, listing in pairs(listings) do
    local pools = {}
    for model in pairs(listing.contexts) do pools[found[model].pool] = true end
    pools_of[id] = sorted_keys(pools)
  end
  return pools_of
end

-- Stores what a backend lists, or with nil forgets it. Returns whether that is a change.
local function store_listing(id, listing)
  local stored, encoded = call('HGET', K.listings, id), listing and cjson.encode(listing) or false
  if stored == encoded then return false end
  for model in pairs(stored and cjson.decode(stored).contexts or {}) do call('HDEL', K.offers, id .. '|' .. model) end
  for model, context in pairs(listing and listing.contexts or {}) do
    local offer = {context = context, withheld = listing.withheld[model], unloaded = listing.unloaded[model]}
    call('HSET', K.offers, id .. '|' .. model, cjson.encode(offer))
  end
  if listing then call('HSET', K.listings, id, encoded) else call('HDEL', K.listings, id) end
  offers = {}
  return true
end
