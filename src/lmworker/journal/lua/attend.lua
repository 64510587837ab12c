-- Say that a queue has a worker with this model, and whether it is idle.
local key, lease, idle_for = model_key(argument(), argument()), argument(), argument()
even_when_full()
redis.call('SET', key, 1, 'PX', lease)
if idle_for ~= '0' then redis.call('SET', key .. ':idle', 1, 'PX', idle_for) end
