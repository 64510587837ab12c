-- Files, and the room in Redis that a tenant's files and unfinished batches take.
--
-- Uses: tenants
local function file_key(id) return prefix .. ':file:' .. id end
local function blocks_key(id) return file_key(id) .. ':blocks' end

-- A tenant's `stored` hash has the size of each thing by its id, and their `total`.
local function release_room(tenant, id)
  local stored = tenant_key(tenant, 'stored')
  local size = redis.call('HGET', stored, id)
  if not size then return end
  redis.call('HDEL', stored, id)
  redis.call('ZREM', tenant_key(tenant, 'stored:until'), id)
  redis.call('HINCRBY', stored, 'total', whole(0 - size))
  if redis.call('EXISTS', tenant_key(tenant, 'stored:until')) == 0 then redis.call('DEL', stored) end
end

local function keep_until(key, time)
  if redis.call('PTTL', key) < time - now then redis.call('PEXPIREAT', key, whole(time)) end
end

local function take_room(tenant, id, size, time)
  release_room(tenant, id)
  local stored = tenant_key(tenant, 'stored')
  redis.call('HSET', stored, id, whole(size))
  redis.call('HINCRBY', stored, 'total', whole(size))
  redis.call('ZADD', tenant_key(tenant, 'stored:until'), whole(time), id)
  keep_until(stored, time)
  keep_until(tenant_key(tenant, 'stored:until'), time)
end

-- What a tenant has stored. What has expired stops counting, and leaves the lists, here.
local function room_taken(tenant)
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', tenant_key(tenant, 'stored:until'), '-inf',
    whole(now), 'LIMIT', 0, 1000)) do
    release_room(tenant, id)
    redis.call('ZREM', tenant_key(tenant, 'files'), id)
    redis.call('ZREM', tenant_key(tenant, 'batches'), id)
  end
  return tonumber(redis.call('HGET', tenant_key(tenant, 'stored'), 'total') or 0)
end

local added_to_lists = 0

-- Put a file or a batch on its tenant's list, whose `kind` is 'files' or 'batches'.
local function add_to_list(tenant, kind, id, time)
  -- A page ends at a score, so no two may be equal.
  local microseconds = clock[1] * 1000000 + clock[2] + added_to_lists
  added_to_lists = added_to_lists + 1
  redis.call('ZADD', tenant_key(tenant, kind), 'NX', whole(microseconds), id)
  keep_until(tenant_key(tenant, kind), time)
end

local RECORD_BYTES = 1000 -- about what Redis needs for a record and its places in the lists

-- Give the blocks of a file their record. `file` has an `id`, a `tenant`, a `filename`, a
-- `purpose`, its `bytes` and `blocks`, the `size` that they take here, and how long to `keep` it.
local function publish_file(file)
  local key = file_key(file.id)
  local expires = now + file.keep
  redis.call('HSET', key, 'v', 1, 'tenant', file.tenant, 'filename', file.filename,
    'purpose', file.purpose, 'bytes', whole(file.bytes), 'blocks', whole(file.blocks),
    'created', whole(now), 'expires', whole(expires))
  redis.call('PEXPIREAT', key, whole(expires))
  redis.call('PEXPIREAT', blocks_key(file.id), whole(expires))
  take_room(file.tenant, file.id, file.size + RECORD_BYTES, expires)
  add_to_list(file.tenant, 'files', file.id, expires)
end

