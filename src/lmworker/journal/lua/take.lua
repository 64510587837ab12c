-- Move the next message from a queue to its taken set. It is never in neither.
local queue, tag, lease = argument(), argument(), argument()

-- Count a message out of its list, and leave for its claim the time when `measure` first saw it.
local function note_departure(list)
  local taken = redis.call('ZADD', arrivals_key(list), 'XX', 'INCR', -1, 'taken')
  if not taken then return end
  local place = math.abs(tonumber(taken))
  local seen = redis.call('ZRANGEBYSCORE', arrivals_key(list), place, '+inf', 'LIMIT', 0, 1)[1]
  if seen then redis.call('SET', first_seen_key(tag), seen, 'PX', lease) end
end

local message = redis.call('HGET', taken_key(queue), tag)
while not message and cursor < #ARGV do
  local list = argument()
  message = redis.call('RPOP', list)
  if message then note_departure(list) end
end
if not message then return nil end
even_when_full()
redis.call('HSET', taken_key(queue), tag, message)
redis.call('ZADD', due_key(queue), whole(now + lease), tag)
return {whole(now), message}
