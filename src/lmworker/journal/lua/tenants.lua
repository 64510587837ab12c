-- A tenant's limits, and what it has spent of them. docs/tenants.md says what each limit does.
local LIMITS = {
  'weight', 'max_running', 'max_waiting', 'highest_priority', 'tokens_per_minute',
  'tokens_per_day', 'tokens_per_month',
}
local MINUTE = 60000
local DAY = DAY_SECONDS * 1000
local today = math.floor(now / DAY)

local function tenant_key(tenant, part) return prefix .. ':tenant:' .. tenant .. ':' .. part end
local tenants_key = prefix .. ':tenants'
local labels_key = prefix .. ':tenants:labels'

local function read_numbers(key, names)
  local values = redis.call('HMGET', key, unpack(names))
  local numbers = {}
  for i, name in ipairs(names) do numbers[name] = values[i] and tonumber(values[i]) or nil end
  return numbers
end

local limits_read = {}

-- A limit that is not set is nil.
local function limits_of(tenant)
  if not limits_read[tenant] then
    local limits = read_numbers(tenant_key(tenant, 'limits'), LIMITS)
    limits.weight = limits.weight or 1
    limits_read[tenant] = limits
  end
  return limits_read[tenant]
end

-- The most urgent priority that a tenant may have, if it asks for this one.
local function allowed_priority(tenant, priority)
  return math.max(priority, limits_of(tenant).highest_priority or 0)
end

-- Days and months count from 1970, in UTC. Scripts have no calendar. This one is right until 2100.
local function first_day_of(month)
  local days_before = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334}
  local years = math.floor(month / 12)
  local years_from_march = math.floor((month - 2) / 12)
  local leap_days = math.floor((years_from_march + 2) / 4)
  return 365 * years + leap_days + days_before[month % 12 + 1]
end

local function month_of(day)
  local month = math.floor(day / 30.4375) + 1
  while first_day_of(month) > day do month = month - 1 end
  return month
end

-- A tenant's tokens of today and of this month, and its `recent` ones. Those drain away at the
-- rate of its `tokens_per_minute`.
local function spending_of(tenant)
  local stored = read_numbers(tenant_key(tenant, 'spent'), {'at', 'day', 'month', 'recent'})
  local spent = {day = 0, month = 0, recent = 0}
  if not stored.at then return spent end
  local last_day = math.floor(stored.at / DAY)
  if last_day >= today then spent.day = stored.day end
  if month_of(last_day) >= month_of(today) then spent.month = stored.month end
  local rate = limits_of(tenant).tokens_per_minute
  if rate then
    spent.recent = math.max(0, stored.recent - math.max(0, now - stored.at) * rate / MINUTE)
  end
  return spent
end

local function spend(tenant, tokens)
  local spent = spending_of(tenant)
  local key = tenant_key(tenant, 'spent')
  local recent = limits_of(tenant).tokens_per_minute and spent.recent + tokens or 0
  redis.call('HSET', key, 'at', whole(now), 'day', whole(spent.day + tokens),
    'month', whole(spent.month + tokens), 'recent', recent)
  if spent.day == 0 then redis.call('EXPIRE', key, 2 * MONTH_SECONDS) end
end

-- A refusal has the `limit`'s name, its `value`, and a `wait` if waiting would help.
local function refusal(tenant, limit, wait)
  return {tenant = tenant, limit = limit, value = limits_of(tenant)[limit], wait = wait}
end

-- A refusal if the tenant has used up a budget, or else nil.
local function over_budget(tenant)
  local limits = limits_of(tenant)
  if not (limits.tokens_per_day or limits.tokens_per_month) then return nil end
  local spent = spending_of(tenant)
  if limits.tokens_per_month and spent.month >= limits.tokens_per_month then
    return refusal(tenant, 'tokens_per_month', first_day_of(month_of(today) + 1) * DAY - now)
  end
  if limits.tokens_per_day and spent.day >= limits.tokens_per_day then
    return refusal(tenant, 'tokens_per_day', (today + 1) * DAY - now)
  end
end

-- A refusal if the tenant is ahead of its `tokens_per_minute`, or else nil. Batches, which have the
-- lowest priority, get the whole rate. But they leave half of a minute's burst to other jobs.
local function over_rate(tenant, priority)
  local rate = limits_of(tenant).tokens_per_minute
  local excess = rate and spending_of(tenant).recent - (priority == 9 and rate / 2 or rate)
  if excess and excess >= 0 then
    return refusal(tenant, 'tokens_per_minute', math.floor(excess / rate * MINUTE) + 1)
  end
end

-- Give a tenant a label of its own in the metrics, if fewer than `most` have one.
local function gets_a_label(tenant, most)
  if redis.call('SISMEMBER', labels_key, tenant) == 1 then return true end
  if redis.call('SCARD', labels_key) >= most then return false end
  redis.call('SADD', labels_key, tenant)
  return true
end

