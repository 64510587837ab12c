-- Look at a job's record and at one of its events.
--
-- Arguments:
--   job_id
--   seq         the event that is wanted, or 0
--   is_reading  whether this puts off the job's `unread_timeout`
--
-- Returns the time, the record's names and values without the large ones, the stream's length, and
-- the event's text.
local LARGE_FIELDS = {request = true, plan = true, ticket = true, outcome = true}
local SECOND_CHANCE = 1500
local args = read_arguments()
local id = args.job_id
local record = record_key(id)

-- A job also looks abandoned when Redis has just come back, and its worker has not yet written.
-- So the first look that finds it overdue gives that worker a moment, once for each lease.
local function allow_for_an_outage(job)
  local overdue, doubted_lease = unpack(redis.call('HMGET', record, 'overdue', 'doubted_lease'))
  if now <= tonumber(overdue) or doubted_lease == job.lease then return end
  even_when_full()
  redis.call('HSET', record, 'doubted_lease', job.lease)
  overdue_at(job, now + SECOND_CHANCE)
end

-- A paused job has lost no worker. It waits for as long as its model has one.
local function allow_for_a_pause(job)
  local paused_by, overdue, queue, fingerprint = unpack(
    redis.call('HMGET', record, 'paused_by', 'overdue', 'queue', 'fingerprint'))
  if not (paused_by and fingerprint) or now <= tonumber(overdue) then return end
  if redis.call('EXISTS', queue_key(queue, 'model:' .. fingerprint)) == 0 then return end
  even_when_full()
  overdue_at(job, now + SECOND_CHANCE)
end

local job = load(id)
if job and not job.ended then
  if args.is_reading and job.unread then
    even_when_full()
    note_reader(job)
  end
  if job.owner and not job.held then allow_for_an_outage(job) end
  if not job.owner and job.status == 'running' then allow_for_a_pause(job) end
end

local fields = {}
for _, name in ipairs(redis.call('HKEYS', record)) do
  if not (LARGE_FIELDS[name] or RESPONSE_FIELDS[name]) then
    table.insert(fields, name)
    table.insert(fields, redis.call('HGET', record, name))
  end
end

local event = ''
if args.seq > 0 then
  local entry_id = whole(args.seq) .. '-0'
  local entry = redis.call('XRANGE', events_key(id), entry_id, entry_id)[1]
  if entry then event = entry[2][2] end
end
return {whole(now), fields, redis.call('XLEN', events_key(id)), event}
