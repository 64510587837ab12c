-- Model names. A job that was sent to a name follows it until the job starts.
--
-- Uses: lanes
local names_key = prefix .. ':fleet:names'
local moving_key = prefix .. ':fleet:names:moving'

local function followers_key(name) return prefix .. ':name:' .. name .. ':waiting' end

-- The queue that a name has for a lot, or nil. See `Route` in names.py.
local function queue_of_name(name, lot)
  local text = redis.call('HGET', names_key, name)
  if not text then return nil end
  local route = cjson.decode(text)
  return route.canary and tonumber(lot) < route.canary_lots and route.canary or route.queue
end

-- The first worker to announce a name decides its queue. After that, only an operator does.
local function announce(name, queue)
  redis.call('HSETNX', names_key, name, cjson.encode({v = 1, queue = queue}))
end

local function is_following(id, name)
  local status, followed = unpack(redis.call('HMGET', record_key(id), 'status', 'name'))
  return status == 'queued' and followed == name
end

local function add_follower(job, name, lot)
  local key = followers_key(name)
  -- A job that starts is removed at once. One that ends unstarted is removed here.
  for _, id in ipairs(redis.call('ZRANGE', key, 0, 1)) do
    if not is_following(id, name) then redis.call('ZREM', key, id) end
  end
  redis.call('HSET', record_key(job.id), 'name', name, 'lot', whole(lot))
  redis.call('ZADD', key, whole(clock[1] * 1000000 + clock[2]), job.id)
  redis.call('EXPIRE', key, MONTH_SECONDS)
end

-- Move a waiting job to where its name now points. Returns whether that is another queue.
local function follow_name(job)
  local record = record_key(job.id)
  local name, lot, queue, ticket = unpack(redis.call('HMGET', record, 'name', 'lot', 'queue', 'ticket'))
  local wanted = name and job.status == 'queued' and queue_of_name(name, lot)
  if not wanted or wanted == queue then return false end
  withdraw_ticket(job) -- if a worker has taken it, `claim.lua` has that worker drop it
  -- The old ticket may be among the withdrawn ones, so no later ticket may equal it.
  local moves = redis.call('HINCRBY', record, 'moves', 1)
  ticket = string.gsub(ticket, '("delivery_tag": "%x+)[^"]*', '%1-' .. whole(moves))
  ticket = string.gsub(ticket, '("routing_key": ")[^"]*', function(key) return key .. wanted end)
  redis.call('HSET', record, 'queue', wanted, 'ticket', ticket)
  note_queue(wanted)
  push_back(lane_of_job(wanted, job), ticket, job)
  return true
end
