-- Move the next message from a queue to its taken set. It is never in neither.
local queue, tag, lease = argument(), argument(), argument()
local message = redis.call('HGET', taken_key(queue), tag)
while not message and cursor < #ARGV do
  local list = argument()
  message = redis.call('RPOP', list)
  if message then redis.call('ZADD', arrivals_key(list), 'XX', 'INCR', -1, 'taken') end
end
if not message then return nil end
even_when_full()
redis.call('HSET', taken_key(queue), tag, message)
redis.call('ZADD', due_key(queue), whole(now + lease), tag)
return {whole(now), message}
