-- Be done with a taken message: for good, for a while, or to the front of a list.
local queue, tag, delay, list = argument(), argument(), tonumber(argument()), argument()
even_when_full()
if delay > 0 then
  redis.call('ZADD', due_key(queue), 'XX', whole(now + delay), tag)
  return
end
local message = list ~= '' and redis.call('HGET', taken_key(queue), tag)
redis.call('HDEL', taken_key(queue), tag)
redis.call('ZREM', due_key(queue), tag)
if message then redis.call('RPUSH', list, message) end
