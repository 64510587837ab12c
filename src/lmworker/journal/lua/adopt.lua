-- Move messages from the lists of an app with other priority options into a queue's own lists.
--
-- Arguments:
--   any number of triples:
--     source  a list that may not exist
--     target  the queue's list for that priority
--     mark    text that a message must have to be moved, since `llama:3` may be another queue
local MOST_FROM_A_LIST = 1000

while cursor < #ARGV do
  local source, target, mark = argument(), argument(), argument()
  if redis.call('TYPE', source).ok == 'list' then
    even_when_full()
    for _ = 1, MOST_FROM_A_LIST do
      local oldest = redis.call('LINDEX', source, -1)
      if not oldest or not string.find(oldest, mark, 1, true) then break end
      redis.call('RPOPLPUSH', source, target)
    end
  end
end
