-- Change or remove a name, unless someone else has changed it since the caller looked.
--
-- Arguments:
--   name
--   seen   its route as the caller read it, if it had one
--   route  its new route; none, to remove it
--
-- Returns 1, or 0 if the caller should look again.
--
-- Uses: names
local args = read_arguments()
local current = redis.call('HGET', names_key, args.name) or nil

if current == args.route then return 1 end
if current ~= args.seen then return 0 end
even_when_full()
if args.route then
  redis.call('HSET', names_key, args.name, args.route)
  redis.call('HSET', moving_key, args.name, 0)
else
  redis.call('HDEL', names_key, args.name)
  redis.call('HDEL', moving_key, args.name)
end
return 1
