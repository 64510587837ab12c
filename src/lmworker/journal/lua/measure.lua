-- Measure a queue.
--
-- Arguments:
--   queue, lists  the queue's name and its lists
--   text_lists    the lists for its text tasks
--   is_exact      read the oldest job's own date, where it has one
--
-- Returns the depth, the depth for text tasks, the oldest message's wait, the outcomes' counts, the
-- jobs that workers hold, the depth at low priority, how many other messages need a worker, the
-- average time of a job, the workers' pace, and the time since they last took anything.
--
-- Uses: lanes
local HOUR = 3600000
local MOST_LANES = 500
local args = read_arguments()

-- Celery's messages have no date. So each look notes the time under the newest one's position,
-- counted from the first that was seen, and `note_departure` counts those that have left.
local function oldest_first_seen(list, length)
  local key = queue_key(list, 'arrivals')
  redis.call('ZADD', key, 'NX', 0, 'taken')
  local taken = math.abs(tonumber(redis.call('ZSCORE', key, 'taken')))
  local newest = taken + length
  local since = redis.call('ZRANGEBYSCORE', key, newest, '+inf', 'LIMIT', 0, 1)[1]
  redis.call('ZREMRANGEBYSCORE', key, newest, '+inf')
  redis.call('ZREMRANGEBYSCORE', key, 1, taken)
  redis.call('ZADD', key, newest, since or whole(now))
  redis.call('EXPIRE', key, DAY_SECONDS)
  return tonumber(redis.call('ZRANGEBYSCORE', key, 1, '+inf', 'LIMIT', 0, 1)[1])
end

local function oldest_enqueued(list)
  local id = task_id_in(envelope_of(redis.call('LINDEX', list, -1) or ''))
  local created = id and redis.call('HGET', record_key(id), 'created')
  return created and tonumber(created)
end

even_when_full()
local oldest = now
for _, list in ipairs(args.lists) do
  discard_withdrawn(list, 'oldest')
  local length = redis.call('LLEN', list)
  if length == 0 then
    redis.call('DEL', queue_key(list, 'arrivals'))
  else
    local first_seen = oldest_first_seen(list, length)
    local enqueued = args.is_exact and oldest_enqueued(list)
    oldest = math.min(oldest, enqueued or first_seen)
  end
end

for _, class in ipairs(args.is_exact and CLASSES or {}) do
  local longest = redis.call('ZRANGE', queue_key(kombu_list(args.queue, class), 'lanes'), -MOST_LANES, -1)
  for _, tenant in ipairs(longest) do
    oldest = math.min(oldest, oldest_enqueued(lane_of(args.queue, class, tenant).key) or now)
  end
end

local waiting = waiting_in_queue(args.queue)
local text_waiting = depth(args.text_lists)
local last_used = redis.call('ZSCORE', queues_key, args.queue)
if waiting + text_waiting == 0 and last_used and now - last_used > HOUR then
  redis.call('ZREM', queues_key, args.queue)
end
local outcomes = redis.call('HGETALL', queue_key(args.queue, 'outcomes'))
local running = redis.call('HLEN', queue_key(args.queue, 'taken'))
  - redis.call('SCARD', queue_key(args.queue, 'put-off'))
local at_low_priority = waiting_in_class(args.queue, 6) + waiting_in_class(args.queue, 9)
-- Only a worker's heartbeat requeues a message whose time has come, or whose worker has gone.
local others = redis.call('ZCOUNT', queue_key(args.queue, 'due'), '-inf', whole(now))
  + redis.call('ZCOUNT', queue_key(args.queue .. '.text', 'due'), '-inf', whole(now))
return {
  waiting, text_waiting, whole(now - oldest), outcomes, math.max(0, running), at_low_priority, others,
  redis.call('GET', queue_key(args.queue, 'duration')) or '',
  redis.call('GET', queue_key(args.queue, 'pace')) or '{}',
  whole(now - (redis.call('GET', queue_key(args.queue, 'last-taken')) or now - DAY_SECONDS * 1000)),
}
