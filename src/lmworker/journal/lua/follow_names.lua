-- Move some of the waiting jobs of a name that has changed, oldest first. Anyone may call this, so
-- a change is completed even if the command that made it is killed.
--
-- Returns how many jobs it has moved, and 1 if there are more to look at.
--
-- Uses: names
local MOST_AT_ONCE = 100

local name = redis.call('HKEYS', moving_key)[1]
if not name then return {0, 0} end
even_when_full()
local after = '(' .. redis.call('HGET', moving_key, name)
local found = redis.call('ZRANGEBYSCORE', followers_key(name), after, '+inf', 'WITHSCORES',
  'LIMIT', 0, MOST_AT_ONCE)
local moved = 0
for i = 1, #found, 2 do
  local id = found[i]
  if not is_following(id, name) then
    redis.call('ZREM', followers_key(name), id)
  elseif follow_name(load(id)) then
    moved = moved + 1
  end
end
if #found == 2 * MOST_AT_ONCE then
  redis.call('HSET', moving_key, name, whole(tonumber(found[#found])))
else
  redis.call('HDEL', moving_key, name)
end
return {moved, redis.call('EXISTS', moving_key)}
