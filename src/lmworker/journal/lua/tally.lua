-- Change a count that is gone at 0. A repeat after a lost reply only makes it one off.
local key, change, keep = argument(), argument(), argument()
even_when_full()
local count = redis.call('INCRBY', key, change)
if count <= 0 then
  redis.call('DEL', key)
elseif keep ~= '0' then
  redis.call('PEXPIRE', key, keep)
end
return count
