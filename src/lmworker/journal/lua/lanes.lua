-- Putting messages into lanes, and taking tickets out of them.
--
-- Beside messages, a lane can hold the **place** of a job that is parked: its message stays among
-- the taken ones. The place is also in a queue's `parked` set, with the time from which it goes
-- before every lane.
--
-- Uses: lists, shares, messages
local PLACE = '^lmworker%-place (%S+) (%d) (%S+)$' -- a tag, a class and a tenant
local PARKED_TAG = '-parked'
local PARKED_LEASE = 60000
local WAIT_AFTER_A_LOSS = 2000

local function some_worker_has_room(queue)
  return redis.call('ZCOUNT', queue_key(queue, 'room'), whole(now), '+inf') > 0
end

-- An idle worker waits on kombu's first list, so that must have something in it to wake it.
local function ring_bell(queue)
  if redis.call('LLEN', queue) == 0 and some_worker_has_room(queue) then
    redis.call('LPUSH', queue, BELL)
  end
end

-- Call this after any change to a lane. It keeps the sizes, so that nothing need visit every lane.
local function recount(lane)
  local is_empty = redis.call('LLEN', lane.key) == 0
  if is_empty then note_empty(lane) end
  if lane.tenant == DEFAULT_TENANT then return end
  local sizes = queue_key(lane.list, 'lanes')
  local total = queue_key(lane.list, 'in-lanes')
  local before = score(sizes, lane.tenant) or 0
  local size = depth({lane.key})
  if is_empty then
    redis.call('ZREM', sizes, lane.tenant)
  else
    redis.call('ZADD', sizes, size, lane.tenant)
  end
  if redis.call('EXISTS', sizes) == 0 then
    redis.call('DEL', total)
  else
    redis.call('SET', total, whole(tonumber(redis.call('GET', total) or 0) + size - before))
  end
end

local function waiting_in_class(queue, class)
  local list = kombu_list(queue, class)
  return depth({list}) + tonumber(redis.call('GET', queue_key(list, 'in-lanes')) or 0)
end

local function waiting_in_queue(queue)
  local count = 0
  for _, class in ipairs(CLASSES) do count = count + waiting_in_class(queue, class) end
  return count
end

local function waiting_of_tenant(queue, tenant)
  local keys = {}
  for i, class in ipairs(CLASSES) do keys[i] = lane_of(queue, class, tenant).key end
  return depth(keys)
end

-- Add a new message to the back of a lane. `job` is its job, if it has a record.
local function push_back(lane, message, job)
  local length = redis.call('LPUSH', lane.key, message)
  if job then
    local ordinal = count_of(lane.key, 'departed') + length
    redis.call('HSET', record_key(job.id), 'list', lane.key, 'ordinal', whole(ordinal))
  end
  if lane.tenant == DEFAULT_TENANT then
    if count_of(lane.key, 'sorted') == length - 1 then add_to_count(lane.key, 'sorted', 1) end
  else
    note_arrival(lane, true)
    recount(lane)
  end
  ring_bell(lane.queue)
end

local function push_front(lane, message)
  redis.call('RPUSH', lane.key, message)
  add_to_count(lane.key, 'departed', -1)
  if lane.tenant == DEFAULT_TENANT then add_to_count(lane.key, 'sorted', 1) end
  end_hold(lane) -- a job that has started is held to no rate
  note_arrival(lane, false)
  recount(lane)
  ring_bell(lane.queue)
end

-- A message's lane, and its job if that has a record.
local function lane_of_message(queue, message)
  local envelope = envelope_of(message)
  local id = task_id_in(envelope)
  local job = id and load(id)
  if job and job.tenant then return lane_of_job(queue, job), job end
  local tenant = tenant_in(message, envelope)
  return lane_of(queue, allowed_priority(tenant, priority_in(envelope)), tenant), job
end

local function put_off(queue, tag, delay)
  redis.call('ZADD', queue_key(queue, 'due'), whole(now + delay), tag)
  redis.call('SADD', queue_key(queue, 'put-off'), tag)
  redis.call('EXPIRE', queue_key(queue, 'put-off'), MONTH_SECONDS)
end

local function is_parked(tag) return string.sub(tag, -#PARKED_TAG) == PARKED_TAG end

-- Give a message that was held under `tag` a place at the front of its lane, and after `wait` the
-- next free slot. Under another tag, it is no longer that delivery's to delete.
local function park(lane, message, tag, wait)
  local parked_tag = tag .. PARKED_TAG
  local place = table.concat({'lmworker-place', parked_tag, whole(lane.class), lane.tenant}, ' ')
  redis.call('HSET', queue_key(lane.queue, 'taken'), parked_tag, message)
  put_off(lane.queue, parked_tag, PARKED_LEASE)
  redis.call('ZADD', queue_key(lane.queue, 'parked'), whole(now + wait), place)
  push_front(lane, place)
end

-- Put a message at the front of its lane. If its job has begun, no higher class holds it up for long.
local function put_back(queue, message, tag)
  local lane, job = lane_of_message(queue, message)
  if lane.class > 0 and job and job.status == 'running' then
    park(lane, message, tag, WAIT_AFTER_A_LOSS)
    return
  end
  push_front(lane, message)
  if job and job.status == 'queued' and job.tenant then
    local ordinal = count_of(lane.key, 'departed') + 1
    redis.call('HSET', record_key(job.id), 'list', lane.key, 'ordinal', whole(ordinal))
  end
end

-- Take a job's ticket out of the queue. False if a worker has it, or may have it.
local function withdraw_ticket(job)
  local fields = redis.call('HMGET', record_key(job.id), 'ticket', 'list', 'queue')
  local ticket, list, queue = unpack(fields)
  if not (ticket or list) then return false end
  local lane = lane_of_job(queue, job)
  if not ticket then
    -- A stock client's message must still reach a worker, which tells its chain.
    add_to_count(list, 'ended', 1)
    recount(lane)
    return false
  end
  -- `take.lua` deletes `list`. A ticket that comes back goes to the front of its lane.
  local is_withdrawn = remove_if_near_an_end(list or lane.key, ticket)
    or (list and job.status == 'queued' and withdraw_from_the_middle(list, ticket))
  recount(lane)
  return is_withdrawn
end

