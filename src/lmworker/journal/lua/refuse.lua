-- Take a list's oldest message away, and store a failure for it in Celery's result backend.
--
-- Arguments:
--   list    the list
--   tag     the message's delivery tag; nothing happens if another is the oldest by now
--   state   Celery's entry for the failure
--   keep    milliseconds to keep it
--   any number of keys, under each of which it is stored and published
local list, tag, state, keep = argument(), argument(), argument(), argument()
local oldest = redis.call('LINDEX', list, -1)
if not oldest or not string.find(oldest, tag, 1, true) then return end
redis.call('RPOP', list)
while cursor < #ARGV do
  local key = argument()
  redis.call('SET', key, state, 'PX', keep)
  redis.call('PUBLISH', key, state)
end
