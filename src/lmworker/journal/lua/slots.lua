-- Whose jobs hold a queue's slots. A slot is a taken message that a worker is serving.
--
-- Uses: lanes
local function running_key(queue, tenant) return queue_key(queue, 'running:' .. tenant) end

local function running_of(queue, tenant) return redis.call('SCARD', running_key(queue, tenant)) end

-- A slot has its lane's `class` and `tenant`, and what `take.lua` said about it.
local function slot_of(queue, tag)
  local text = redis.call('HGET', queue_key(queue, 'slots'), tag)
  return text and cjson.decode(text)
end

local function jobs_held_by(queue, worker_id)
  return tonumber(redis.call('HGET', queue_key(queue, 'held'), worker_id) or 0)
end

local function count_held(queue, tag, change)
  local key = queue_key(queue, 'held')
  local worker_id = worker_of(tag) or tag
  if redis.call('HINCRBY', key, worker_id, change) <= 0 then redis.call('HDEL', key, worker_id) end
  redis.call('EXPIRE', key, DAY_SECONDS)
end

local function fill_slot(queue, tag, slot)
  count_held(queue, tag, 1)
  redis.call('HSET', queue_key(queue, 'slots'), tag, cjson.encode(slot))
  redis.call('SADD', running_key(queue, slot.tenant), tag)
end

local function free_slot(queue, tag)
  local slot = slot_of(queue, tag)
  if not slot then return end
  count_held(queue, tag, -1)
  redis.call('HDEL', queue_key(queue, 'slots'), tag)
  redis.call('SREM', running_key(queue, slot.tenant), tag)
  if not limits_of(slot.tenant).max_running then return end
  for _, class in ipairs(CLASSES) do
    if end_hold(lane_of(queue, class, slot.tenant)) then ring_bell(queue) end
  end
end

-- Earlier releases requeue and forget messages without freeing their slots.
local function free_abandoned_slots(queue, tags)
  for _, tag in ipairs(tags) do
    if redis.call('HEXISTS', queue_key(queue, 'taken'), tag) == 0 then free_slot(queue, tag) end
  end
end

local function is_at_max_running(queue, tenant)
  local most = limits_of(tenant).max_running
  if not most or running_of(queue, tenant) < most then return false end
  free_abandoned_slots(queue, redis.call('SMEMBERS', running_key(queue, tenant)))
  return running_of(queue, tenant) >= most
end

-- Forget that a worker holds a message.
local function drop_taken(queue, tag)
  redis.call('HDEL', queue_key(queue, 'taken'), tag)
  redis.call('ZREM', queue_key(queue, 'due'), tag)
  free_slot(queue, tag)
end

