-- Make a batch of the rows that `stage.lua` has stored, or one that has failed at once.
--
-- Arguments:
--   id, tenant
--   draft_id  the name under which the rows were stored
--   fields   more values for its record, by name; with `errors`, it has failed
--   total    how many rows it has
--   size     the bytes that they take
--   window   how long it may run
--   keep     how long to keep it after that
--
-- Returns 1, or 0 if Redis has lost some of the rows.
--
-- Uses: batch_ending
local args = read_arguments()
local id = args.id
local key = batch_key(id)
local draft = rows_key(args.draft_id)

even_when_full()
release_room(args.tenant, args.draft_id)
if redis.call('EXISTS', key) == 1 then
  redis.call('DEL', draft)
  return 1
end
if redis.call('HLEN', draft) ~= args.total then return 0 end
redis.call('HSET', key, 'v', 1, 'tenant', args.tenant, 'status', 'in_progress',
  'created', whole(now), 'expires', whole(now + args.window), 'keep', whole(args.keep),
  'total', whole(args.total), 'next_row', 0, 'completed', 0, 'failed', 0)
for name, value in pairs(args.fields) do redis.call('HSET', key, name, value) end
if args.fields.errors then
  end_batch(id, 'failed')
  return 1
end

local gone_at = now + args.window + args.keep
redis.call('HSET', key, 'gone_at', whole(gone_at))
redis.call('PEXPIREAT', key, whole(gone_at))
redis.call('RENAME', draft, rows_key(id))
redis.call('PEXPIREAT', rows_key(id), whole(gone_at))
take_room(args.tenant, id, args.size + RECORD_BYTES, gone_at)
add_to_list(args.tenant, 'batches', id, gone_at)
redis.call('ZADD', batches_due_key, whole(now), id)
return 1
