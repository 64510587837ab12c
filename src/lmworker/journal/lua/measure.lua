-- A queue's depth, the oldest message's wait, its text lane's depth, and its outcomes.
local queue, is_exact = argument(), argument() == '1'
local lists, text_lists = arguments(argument()), arguments(argument())
even_when_full()

-- Celery's messages have no date. So each look notes the time under the newest one's place, counted
-- from the first that was seen, and `take` counts those that have left.
local function first_seen(key, length)
  redis.call('ZADD', key, 'NX', 0, 'taken')
  local taken = math.abs(tonumber(redis.call('ZSCORE', key, 'taken')))
  local newest = taken + length
  local since = redis.call('ZRANGEBYSCORE', key, newest, '+inf', 'LIMIT', 0, 1)[1]
  redis.call('ZREMRANGEBYSCORE', key, newest, '+inf')
  redis.call('ZREMRANGEBYSCORE', key, 1, taken)
  redis.call('ZADD', key, newest, since or whole(now))
  redis.call('EXPIRE', key, 86400)
  return tonumber(redis.call('ZRANGEBYSCORE', key, 1, '+inf', 'LIMIT', 0, 1)[1])
end

local function enqueued(list)
  local id = string.match(redis.call('LINDEX', list, -1), '"id": "([^"]+)"')
  local created = id and redis.call('HGET', record_key(id), 'created')
  return created and tonumber(created)
end

local depth, text_depth, oldest = 0, 0, now
for _, list in ipairs(lists) do
  local length = redis.call('LLEN', list)
  if length == 0 then
    redis.call('DEL', arrivals_key(list))
  else
    local seen = first_seen(arrivals_key(list), length)
    depth, oldest = depth + length, math.min(oldest, is_exact and enqueued(list) or seen)
  end
end
for _, list in ipairs(text_lists) do text_depth = text_depth + redis.call('LLEN', list) end

local used = redis.call('ZSCORE', queues_key, queue)
if depth + text_depth == 0 and used and now - used > 3600000 then
  redis.call('ZREM', queues_key, queue)
end
return {depth, text_depth, whole(now - oldest), redis.call('HGETALL', outcomes_key(queue))}
