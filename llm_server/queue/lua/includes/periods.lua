-- Statistics are kept in periods of Redis's clock, so that all fronts agree on them.
--include base

local MINUTE = {seconds = 60, kept = 60}
local RECENT = {seconds = 10, kept = 6}
local CLIENTS = {seconds = 300, kept = 12}

local wall = wall_clock()

local function current(period)
  return math.floor(wall / 1000 / period.seconds)
end

local function oldest(period)
  return current(period) - period.kept + 1
end
