-- Give a job a record if it has none, so that it can be settled.
--
-- Arguments:
--   job_id
--   retention
--   webhook_url  if given, where its end is announced
local args = read_arguments()

if load(args.job_id) then return end
even_when_full()
overdue_at(create(args.job_id, args.retention), now + 60000)
if args.webhook_url then
  redis.call('HSET', record_key(args.job_id), 'webhook_url', args.webhook_url)
end
