-- Store some blocks of a file, or some rows of a batch, that has no record yet. They soon expire
-- unless it gets one.
--
-- Arguments:
--   tenant, id
--   key     the hash that takes them
--   first   the number of the first
--   texts   a list
--   size    the bytes that all of its texts so far take
--   most    the most bytes that the tenant may store
--
-- Returns 1, or 0 if the tenant has no room for them.
--
-- Uses: files
local STAGED_FOR = 600000
local args = read_arguments()

redis.call('SET', prefix .. ':nothing', '', 'XX') -- the first write, which a full Redis refuses
release_room(args.tenant, args.id)
if room_taken(args.tenant) + args.size > args.most then
  redis.call('DEL', args.key)
  return 0
end
for i, text in ipairs(args.texts) do redis.call('HSET', args.key, whole(args.first + i - 1), text) end
redis.call('PEXPIRE', args.key, STAGED_FOR)
take_room(args.tenant, args.id, args.size, now + STAGED_FOR)
return 1
