-- Write some rows' output, and erase those rows and their jobs. The last row ends the batch.
--
-- Arguments:
--   id
--   rows               their numbers
--   completed, failed  each, if given, is a block of the file for such rows
--   counts             what to add to the record's numbers, by name
--
-- Returns 1; or 0, having done nothing, if another step has collected or sent one of the rows.
--
-- Uses: batch_ending, index
local MOST_CHOICES = 128
local args = read_arguments()
local id = args.id
local key = batch_key(id)

local jobs = {}
for _, row in ipairs(args.rows) do
  if redis.call('HEXISTS', rows_key(id), whole(row)) == 0 then return 0 end
  for choice = 0, MOST_CHOICES - 1 do
    local job = load(job_of_row(id, whole(row), choice))
    if not job then break end
    if not job.ended then return 0 end
    table.insert(jobs, job)
  end
end

even_when_full() -- the rows and their jobs take more room than their output
for _, job in ipairs(jobs) do
  if job.tenant then remove_from_index(job.id, job.tenant) end
  redis.call('DEL', record_key(job.id), events_key(job.id), state_key(job.id))
end
for _, row in ipairs(args.rows) do
  redis.call('HDEL', rows_key(id), whole(row))
  redis.call('ZREM', window_key(id), whole(row))
end
for name, count in pairs(args.counts) do redis.call('HINCRBY', key, name, whole(count)) end
for outcome in pairs(FILE_NAMES) do
  if args[outcome] then
    local file_id, gone_at = unpack(redis.call('HMGET', key, outcome .. '_file', 'gone_at'))
    local number = redis.call('HINCRBY', key, outcome .. '_blocks', 1) - 1
    redis.call('HSET', blocks_key(file_id), whole(number), args[outcome])
    redis.call('PEXPIREAT', blocks_key(file_id), gone_at)
    redis.call('HINCRBY', key, outcome .. '_size', #args[outcome])
  end
end

if redis.call('EXISTS', rows_key(id)) == 0 then
  local endings = {in_progress = 'completed', cancelling = 'cancelled', expiring = 'expired'}
  end_batch(id, endings[redis.call('HGET', key, 'status')])
end
return 1
