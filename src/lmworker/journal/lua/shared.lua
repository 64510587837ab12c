-- Put before every script. docs/redis-keys.md lists each key with its type, fields and expiry.
-- Times are milliseconds on Redis's clock, the one that all hosts share.
local prefix = ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local DAY_SECONDS = 86400
local MONTH_SECONDS = 30 * DAY_SECONDS
local DEFAULT_TENANT = 'default'

-- The script's arguments by name, as `Script.argv` in steps.py wrote them.
local function read_arguments()
  local args = cjson.decode(ARGV[2])
  for i = 3, #ARGV, 2 do args[ARGV[i]] = ARGV[i + 1] end
  return args
end

-- A number as digits. Left to itself, Redis may write a large one with an exponent.
local function whole(number) return string.format('%.0f', number) end

-- Keys ---------------------------------------------------------------------------------------

local function channel(id) return prefix .. ':job:' .. id end
local function record_key(id) return channel(id) .. ':record' end
local function events_key(id) return channel(id) .. ':events' end
local function state_key(id) return 'celery-task-meta-' .. id end
local function mark_key(mark) return prefix .. ':revoked:' .. mark end

local function queue_key(queue, part) return prefix .. ':queue:' .. queue .. ':' .. part end
local function first_seen_key(tag) return prefix .. ':first-seen:' .. tag end
local function gone_key(worker_id) return prefix .. ':fleet:gone:' .. worker_id end
local function beats_key(queue) return prefix .. ':fleet:beats:' .. queue end
local sleeping_key = prefix .. ':fleet:sleeping'
local workers_key = prefix .. ':fleet:workers'
local workers_due_key = prefix .. ':fleet:due'
local queues_key = prefix .. ':fleet:queues'
local since_key = prefix .. ':since'

-- A tag is a worker's id, a dot and a number. Those of the first release have no dot.
local function worker_of(tag) return string.match(tag, '^(.+)%.') end

-- A full Redis -------------------------------------------------------------------------------

-- A Redis at its memory limit refuses only a script's first write, and never a deletion.
-- Work that ends jobs or keeps them safe starts with this, so that it goes through.
local function even_when_full() redis.call('DEL', prefix .. ':nothing') end

-- Whether Redis is at its memory limit. Call it before any write. Later writes go through.
local function is_full()
  local probe = redis.pcall('SET', prefix .. ':nothing', '', 'XX')
  even_when_full() -- this raises any other cause, such as a replica's READONLY
  return type(probe) == 'table' and probe.err ~= nil
end

-- A job's record -----------------------------------------------------------------------------

local SMALL_FIELDS = {
  'status', 'seq', 'owner', 'lease', 'cancel', 'keep_events', 'keep_result', 'quiet', 'unread',
  'read_by', 'tenant', 'priority', 'counted',
}

-- The small fields of a job's record, or nil if it has none.
local function load(id)
  local values = redis.call('HMGET', record_key(id), unpack(SMALL_FIELDS))
  if not values[1] then return nil end
  local job = {id = id}
  for i, name in ipairs(SMALL_FIELDS) do job[name] = values[i] end
  job.seq = tonumber(job.seq)
  job.ended = job.status ~= 'queued' and job.status ~= 'running'
  job.held = job.owner and tonumber(job.lease) > now
  return job
end

-- The fields of a record that only the Responses API reads. They can be as large as a request.
local RESPONSE_FIELDS = {response = true, input_items = true}

-- No key of a job expires before the job is overdue, and each expires some time after.
local function overdue_at(job, time)
  redis.call('HSET', record_key(job.id), 'overdue', whole(time))
  local keep = math.max(job.keep_events, job.keep_result)
  for _, key in ipairs({record_key(job.id), events_key(job.id), state_key(job.id)}) do
    redis.call('PEXPIREAT', key, whole(time + keep))
  end
end

-- `retention` has `events` and `result`: how long to keep each after the job ends.
local function create(id, retention)
  redis.call('HSET', record_key(id), 'v', 1, 'status', 'queued', 'seq', 0, 'created', whole(now),
    'keep_events', whole(retention.events), 'keep_result', whole(retention.result))
  redis.call('DEL', events_key(id))
  return load(id)
end

-- Start or renew an owner's lease.
local function hold(job, owner, lease, takeover_wait)
  redis.call('HSET', record_key(job.id), 'owner', owner, 'lease', whole(now + lease))
  overdue_at(job, now + lease + takeover_wait)
  redis.call('SET', since_key, redis.call('GET', since_key) or whole(now), 'EX', MONTH_SECONDS)
end

local function append(job, event)
  job.seq = job.seq + 1
  redis.call('XADD', events_key(job.id), job.seq .. '-0', 'event', event)
  redis.call('HSET', record_key(job.id), 'seq', job.seq)
  redis.call('PUBLISH', channel(job.id), event)
end

local function set_celery_state(job, state)
  if job.quiet then return end
  redis.call('SET', state_key(job.id), state, 'PX', job.keep_result)
  redis.call('PUBLISH', state_key(job.id), state)
end

-- Give a job that must be read more time.
local function note_reader(job)
  job.read_by = now + job.unread
  redis.call('HSET', record_key(job.id), 'read_by', whole(job.read_by))
end

