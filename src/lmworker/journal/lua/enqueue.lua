-- Write a job's record and queue its ticket, both or neither.
--
-- Arguments:
--   job_id
--   request, digest  the request as JSON, and its hash
--   mark             the mark that a forgotten job of this id has left
--   queue, tenant
--   name, lot        if given, the job goes where that name points, and to `queue` only without it
--   prefixes         if given, they find the worker that has the prompt's start
--   priority         it is lowered to the tenant's highest, unless it `is_asked_for`
--   ticket           the Celery message to push
--   expires          how long the job may wait for its first start
--   unread           if given, how long it may go without a reader
--   retention
--   keeps_request    whether to keep the request if the job fails
--   is_quiet         whether to write no state for Celery
--   max_depth        refuse the job if its tenant has this many waiting
--   webhook_url      if given, where its end is announced
--   response, input_items  if given, what the Responses API keeps with the job
--   batch_id, row    if given, the job is refused unless that batch still wants that row
--
-- Returns 'ok', 'conflict', 'full', 'unwanted', a refusal as JSON, or 'busy' if it should be sent
-- again.
--
-- Uses: sorting, batches, webhooks, names, affinity
local args = read_arguments()
local id = args.job_id
local tenant = args.tenant
local record = record_key(id)
args.queue = args.name and queue_of_name(args.name, args.lot) or args.queue

if load(id) then
  local digest, queue, name = unpack(redis.call('HMGET', record, 'digest', 'queue', 'name'))
  if digest and digest ~= args.digest then return 'conflict' end
  if queue and queue ~= args.queue and name ~= args.name then return 'conflict' end
  return 'ok'
end

if args.batch_id and not wants_row(args.batch_id, args.row) then return 'unwanted' end

local priority = allowed_priority(tenant, args.priority)
local waiting = waiting_of_tenant(args.queue, tenant)
local most_waiting = math.min(args.max_depth, limits_of(tenant).max_waiting or math.huge)
if tenant == DEFAULT_TENANT and waiting >= most_waiting then
  -- With no worker up, other tenants' messages can still be in its lanes.
  for _, class in ipairs(CLASSES) do
    if sort(args.queue, class, args.retention) then return 'busy' end
  end
  waiting = waiting_of_tenant(args.queue, tenant)
end
local is_too_urgent = args.is_asked_for and priority ~= args.priority
local has_too_many = waiting >= (limits_of(tenant).max_waiting or math.huge)
local refused = (is_too_urgent and refusal(tenant, 'highest_priority'))
  or over_budget(tenant)
  or over_rate(tenant, priority)
  or (has_too_many and refusal(tenant, 'max_waiting', 1000))
if refused then return cjson.encode(refused) end
-- Batches leave half of a tenant's places in the queue to its other jobs.
if waiting >= (args.batch_id and most_waiting / 2 or args.max_depth) then return 'full' end

local job = create(id, args.retention) -- the first write, which a full Redis refuses
redis.call('DEL', mark_key(args.mark), state_key(id))
redis.call('HSET', record, 'digest', args.digest, 'request', args.request, 'queue', args.queue,
  'ticket', args.ticket, 'expires', whole(now + args.expires))
if args.keeps_request then redis.call('HSET', record, 'keeps_request', 1) end
if args.is_quiet then redis.call('HSET', record, 'quiet', 1) end
for _, name in ipairs({'webhook_url', 'response', 'input_items'}) do
  if args[name] then redis.call('HSET', record, name, args[name]) end
end
if args.webhook_url then
  redis.call('ZADD', watched_key, whole(now + args.expires + 1), id)
  redis.call('EXPIRE', watched_key, MONTH_SECONDS)
end
assign(job, tenant, priority)
overdue_at(job, now + args.expires)
if args.unread then
  job.unread = args.unread
  redis.call('HSET', record, 'unread', whole(args.unread))
  note_reader(job)
end
if args.name then add_follower(job, args.name, args.lot) end
if args.prefixes then find_home(args.queue, job, args.prefixes) end
note_queue(args.queue)
push_back(lane_of_job(args.queue, job), args.ticket, job)
return 'ok'
