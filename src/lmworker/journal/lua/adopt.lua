-- Move messages from the lists of an app with other priority options into a queue's own lists.
--
-- Arguments:
--   queue     the queue's name
--   any number of triples:
--     source  a list that may not exist
--     target  the queue's list for that priority
--     mark    text that a message must have to be moved, since `llama:3` may be another queue,
--             unless its exchange is bound to this queue and not to one of that name
local MOST_FROM_A_LIST = 1000
local queue = argument()

-- A topic exchange leaves its own routing key in a message, in place of the queue's name.
local function is_bound_here(message, source)
  local is_read, exchange = pcall(function()
    return '' .. cjson.decode(message).properties.delivery_info.exchange
  end)
  if not is_read then return false end
  local separator, found = source:sub(#queue + 1, -2), false
  for _, binding in ipairs(redis.call('SMEMBERS', '_kombu.binding.' .. exchange)) do
    if binding:sub(-#source) == source then return false end
    found = found or binding:sub(-#separator - #queue) == separator .. queue
  end
  return found
end

while cursor < #ARGV do
  local source, target, mark = argument(), argument(), argument()
  if redis.call('TYPE', source).ok == 'list' then
    even_when_full()
    for _ = 1, MOST_FROM_A_LIST do
      local oldest = redis.call('LINDEX', source, -1)
      if not oldest then break end
      if not (string.find(oldest, mark, 1, true) or is_bound_here(oldest, source)) then break end
      redis.call('RPOPLPUSH', source, target)
    end
  end
end
