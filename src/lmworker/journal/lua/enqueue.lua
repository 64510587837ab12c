-- Write a job's record and queue its ticket, both or neither.
local id, digest, request, mark = argument(), argument(), argument(), argument()
local queue, list, ticket = argument(), argument(), argument()
local expires, keep_events, keep_result = argument(), argument(), argument()
local unread, max_length = argument(), tonumber(argument())
local lists = arguments(argument())

if load(id) then
  local known = redis.call('HMGET', record_key(id), 'digest', 'queue')
  return (known[1] or digest) == digest and (known[2] or queue) == queue and 'ok' or 'conflict'
end

local length = 0
for _, name in ipairs(lists) do length = length + redis.call('LLEN', name) end
if length >= max_length then return 'full' end

local job = create(id, keep_events, keep_result)
redis.call('DEL', mark_key(mark), state_key(id))
redis.call('HSET', record_key(id), 'digest', digest, 'request', request, 'queue', queue,
  'list', list, 'ticket', ticket, 'expires', whole(now + expires))
overdue_at(job, now + expires)
if unread ~= '0' then
  job.unread = unread
  redis.call('HSET', record_key(id), 'unread', unread)
  note_reader(job)
end
know_queue(queue)
redis.call('LPUSH', list, ticket)
return 'ok'
