-- The receivers that have a webhook to be sent, each with how long the first has been due.
-- It writes nothing.
--
-- Uses: webhooks
local due = redis.call('ZRANGEBYSCORE', receivers_key, '-inf', whole(now), 'WITHSCORES')
local found = {}
for i = 1, #due, 2 do table.insert(found, {due[i], now - tonumber(due[i + 1])}) end
return found
