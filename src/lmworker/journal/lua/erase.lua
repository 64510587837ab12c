-- Erase a file, or what was staged for a file or a batch.
--
-- Arguments:
--   tenant, id
--   keys  a list
--
-- Uses: files
local STILL_LISTED_FOR = 600000 -- a caller may ask for the page after a file that it has deleted
local args = read_arguments()

even_when_full()
redis.call('DEL', unpack(args.keys))
release_room(args.tenant, args.id)
if redis.call('ZSCORE', tenant_key(args.tenant, 'files'), args.id) then
  take_room(args.tenant, args.id, 0, now + STILL_LISTED_FOR)
end
