-- Some of a tenant's files or batches. It writes nothing.
--
-- Arguments:
--   tenant
--   kind          'files' or 'batches'
--   start_of_key  what comes before an id in the key of its record
--   after         if given, start after this id
--   is_oldest_first
--
-- Returns each one's id and record, which is empty if it has expired; or nil if `after` is unknown.
--
-- Uses: files
local PAGE = 100
local args = read_arguments()
local key = tenant_key(args.tenant, args.kind)

local score = args.after and redis.call('ZSCORE', key, args.after)
if args.after and not score then return nil end
local start = score and '(' .. whole(tonumber(score))
local ids
if args.is_oldest_first then
  ids = redis.call('ZRANGE', key, start or '-inf', '+inf', 'BYSCORE', 'LIMIT', 0, PAGE)
else
  ids = redis.call('ZRANGE', key, start or '+inf', '-inf', 'BYSCORE', 'REV', 'LIMIT', 0, PAGE)
end

local found = {}
for i, id in ipairs(ids) do found[i] = {id, redis.call('HGETALL', args.start_of_key .. id)} end
return found
