-- Erase a file, or what was staged for a file or a batch.
--
-- Arguments:
--   tenant, id
--   keys  a list
--
-- Uses: files
local args = read_arguments()

even_when_full()
redis.call('DEL', unpack(args.keys))
release_room(args.tenant, args.id)
redis.call('ZREM', tenant_key(args.tenant, 'files'), args.id)
