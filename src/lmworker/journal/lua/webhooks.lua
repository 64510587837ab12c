-- Webhooks that have yet to arrive. Each waits with the others for its **receiver**, which is an
-- origin and a tenant, so that a slow receiver holds up nobody else's.
local WEBHOOK_SECONDS = 8 * DAY_SECONDS -- a day of attempts, and a week on the list
local receivers_key = prefix .. ':webhooks:receivers'
local undelivered_key = prefix .. ':webhooks'
local watched_key = prefix .. ':webhooks:watched'

local function webhook_key(name) return prefix .. ':webhook:' .. name end
local function webhooks_due_key(receiver) return prefix .. ':webhooks:due:' .. receiver end

-- Call this after any change to a receiver's webhooks.
local function note_next_due(receiver)
  local due = webhooks_due_key(receiver)
  local first = redis.call('ZRANGE', due, 0, 0, 'WITHSCORES')[2]
  if first then
    redis.call('ZADD', receivers_key, first, receiver)
    redis.call('EXPIRE', due, WEBHOOK_SECONDS)
    redis.call('EXPIRE', receivers_key, WEBHOOK_SECONDS)
  else
    redis.call('ZREM', receivers_key, receiver)
  end
end

-- Start a day of attempts.
local function start_attempts(name, receiver)
  redis.call('HSET', webhook_key(name), 'status', 'pending', 'since', whole(now), 'attempts', 0)
  redis.call('EXPIRE', webhook_key(name), WEBHOOK_SECONDS)
  redis.call('ZADD', undelivered_key, whole(now), name)
  redis.call('ZREMRANGEBYSCORE', undelivered_key, '-inf', whole(now - WEBHOOK_SECONDS * 1000))
  redis.call('EXPIRE', undelivered_key, WEBHOOK_SECONDS)
  redis.call('ZADD', webhooks_due_key(receiver), whole(now), name)
  note_next_due(receiver)
end

-- Queue a webhook, in the step that ends its subject. `subject` has a `kind`, an `id`, when it was
-- `created`, its `tenant`, its `url`, and the `outcome` and the `reason` of its end.
local function announce(subject)
  local name = subject.id .. ':' .. subject.created
  local receiver = string.lower(string.match(subject.url, '^%a+://[^/?]+')) .. ' ' .. subject.tenant
  redis.call('HSET', webhook_key(name), 'v', 1, 'receiver', receiver, 'url', subject.url,
    'kind', subject.kind, 'subject', subject.id, 'tenant', subject.tenant,
    'outcome', subject.outcome, 'reason', subject.reason, 'created', whole(now))
  start_attempts(name, receiver)
end

local function announce_job(id, url, tenant)
  local record = record_key(id)
  redis.call('ZREM', watched_key, id)
  local created, status, reason = unpack(redis.call('HMGET', record, 'created', 'status', 'reason'))
  local kind = redis.call('HEXISTS', record, 'response') == 1 and 'response' or 'job'
  announce({kind = kind, id = id, created = created, tenant = tenant or DEFAULT_TENANT, url = url,
    outcome = status, reason = reason or ''})
end

