-- For each unfinished batch: its gateway's queue, its rows for each model as JSON, its rows in all,
-- and how many of those are not yet in its window. It writes nothing.
--
-- Uses: batches
local MOST_BATCHES = 200

local found = {}
for _, id in ipairs(redis.call('ZRANGE', batches_due_key, 0, MOST_BATCHES - 1)) do
  local queue, models, total, next_row = unpack(
    redis.call('HMGET', batch_key(id), 'home_queue', 'rows_by_model', 'total', 'next_row'))
  if queue then table.insert(found, {queue, models or '{}', tonumber(total), total - next_row}) end
end
return found
