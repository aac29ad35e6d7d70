-- Every tokenwell verb, for any number of buckets, at one reading of the server's clock.
--
-- KEYS lists the buckets to visit, and ARGV[1] the instructions of each visit; script.rs writes both.
-- ARGV[2], which only tests send, replaces the clock. docs/limiter.md has the rules for a key's quota.
--
-- A bucket gains `gain` tokens every `period` microseconds and holds `tokens + fraction / period`.
-- All of these are integers that a double holds exactly, so no refill is ever rounded.

-- Numbered as `Verb` and `Naming` are in Rust.
local TAKE, CHECK, PROBE, GATE, COMMIT, UP_TO = 0, 1, 2, 3, 4, 5
local ADD, SET, LOWER, PAUSE, RESUME = 6, 7, 8, 9, 10
local UNNAMED, OWN, OWN_IF_IDLE = 0, 2, 3
-- A capacity above MOST means "unlimited".
local EXACT, TEN_YEARS, MOST = 2 ^ 52, 315576e9, 1e15
local pcall, decode, format = redis.pcall, struct.unpack, string.format
local KEYS, tonumber, type, unpack = KEYS, tonumber, type, unpack

-- The quotient and remainder of (a * b + carry) / c, where the product may not fit a double.
local function divide(a, b, carry, c)
  local sum = a * b + carry
  if sum < EXACT then
    local rest = sum % c
    return (sum - rest) / c, rest
  end
  local quotient, rest = 0, b % c
  local whole = (b - rest) / c
  while a > 0 do
    if a % 2 == 1 then
      a, quotient, carry = a - 1, quotient + whole, carry + rest
      if carry >= c then quotient, carry = quotient + 1, carry - c end
    end
    a, whole, rest = a / 2, whole * 2, rest * 2
    if rest >= c then whole, rest = whole + 1, rest - c end
  end
  return quotient, carry
end

-- A balance within its limits: the capacity above, and ten years of refill below.
local function clamp(tokens, fraction, capacity, gain, period)
  if tokens >= capacity then return capacity, 0 end
  if tokens >= -10 then return tokens, fraction end
  local debt, rest = TEN_YEARS * 1000, 0
  if gain < period * 1000 then debt, rest = divide(TEN_YEARS, gain, 0, period) end
  if rest > 0 then debt, rest = debt + 1, period - rest end
  if tokens < -debt or (tokens == -debt and fraction < rest) then return -debt, rest end
  return tokens, fraction
end

-- A balance `elapsed` microseconds later.
local function refill(tokens, fraction, elapsed, capacity, gain, period)
  local gained, rest = divide(elapsed, gain, fraction, period)
  if tokens + gained >= capacity then return capacity, 0 end
  return tokens + gained, rest
end

-- The field `quota_notes`, which an ordinary key does not have.
local function print_notes(own, window, peak, peak_refill)
  if own + window + peak == 0 then return '' end
  return format('own=%d window=%d peak=%d peak_refill=%d', own, window, peak, peak_refill)
end

-- How long a key must have been full before it is idle.
local function linger(capacity, window, peak, peak_refill)
  if peak <= capacity then return window end
  local rest, remainder = divide(peak - capacity, peak_refill, 0, peak)
  return math.max(window, remainder > 0 and rest + 1 or rest)
end

-- The balance that `time` of refill brings back to zero.
local function owing_for(time, gain, period)
  local whole, rest = divide(time, gain, 0, period)
  if rest == 0 then return -whole, 0 end
  return -whole - 1, period - rest
end

local function lower(tokens, fraction, other_tokens, other_fraction)
  if other_tokens < tokens or (other_tokens == tokens and other_fraction < fraction) then
    return other_tokens, other_fraction
  end
  return tokens, fraction
end

-- Brings the bucket `b` up to `age` microseconds ago, and moves it to another quota then. It does
-- what `Balance::convert` and `Peak::with` do in process, and the reasons are given there.
local function convert(b, capacity, gain, period, window, age)
  age = math.min(age, b.age)
  local tokens, fraction = refill(b.tokens, b.fraction, b.age - age, b.capacity, b.gain, b.period)
  local most = math.max(b.peak, b.capacity)
  if b.capacity > MOST or capacity > MOST then
    tokens, fraction, most = capacity, 0, 0
  else
    local in_debt_for = math.ceil((-tokens * b.period - fraction) / b.gain)
    fraction = divide(fraction, period, 0, b.period)
    if window == 0 or b.window == 0 then
      tokens = tokens + math.max(capacity - most, 0)
    else
      local least, least_fraction = lower(tokens, fraction, owing_for(window, gain, period))
      tokens = tokens - math.max(b.capacity - capacity, 0)
      if in_debt_for > 0 then
        tokens, fraction = lower(tokens, fraction, owing_for(math.min(in_debt_for, window), gain, period))
      end
      if tokens < least or (tokens == least and fraction < least_fraction) then
        tokens, fraction = least, least_fraction
      end
    end
  end
  if capacity >= most then
    b.peak, b.peak_refill = 0, 0
  elseif capacity < b.capacity then
    local time, rest = divide(b.capacity, b.period, 0, b.gain)
    b.peak, b.peak_refill = most, math.max(b.peak_refill, rest > 0 and time + 1 or time)
  end
  b.tokens, b.fraction = clamp(tokens, fraction, capacity, gain, period)
  b.capacity, b.gain, b.period, b.window, b.age = capacity, gain, period, window, age
end

local function is_under(b, capacity, gain, period)
  return b.capacity == capacity and b.gain == gain and b.period == period
end

-- Whether the bucket `b` is idle now, if it is not paused.
local function is_idle(b)
  local rested = b.age - linger(b.capacity, b.window, b.peak, b.peak_refill)
  return rested >= 0 and refill(b.tokens, b.fraction, rested, b.capacity, b.gain, b.period) == b.capacity
end

-- The integer in a field, or nil. Buckets have many values in common, and parsing is slow.
local parsed = {}
local function parse(text)
  local number = tonumber(text)
  if number and number % 1 == 0 and number > -1e18 and number < 1e18 then
    parsed[text] = number
    return number
  end
end

-- The reverse.
local printed = {}
local function digits(number)
  local text = format('%d', number)
  printed[number] = text
  return text
end

local now = tonumber(ARGV[2])
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1e6 + time[2]
end
local now_text = format('%d', now)

local program, cursor = ARGV[1], 1
-- The quota that the call carries. The limiter's last `changes` quotas start at `first_change`.
local call_capacity, call_gain, call_period, call_window, changes, first_change, naming, call_own
local call_capacity_text, call_rate_text, call_notes
-- Whether one of a request's several limits has refused or failed.
local blocked, was_gate = false, false
local reply, answers, answered, fields = { '', '' }, { 0, 0, 0, 0, 0 }, 0, { 0, 0, 0, 0, 0, 0 }
local stored_quotas

for visit = 1, #KEYS do
  local key = KEYS[visit]
  local verb, times, more, new_quota, n, keep
  verb, times, more, new_quota, n, keep, cursor = decode('<BHBBdd', program, cursor)
  if new_quota == 1 then
    call_capacity, call_gain, call_period, call_window, changes, first_change =
      decode('<ddddd', program, cursor)
    call_capacity_text, call_rate_text, naming, cursor =
      decode('<ssB', program, first_change + 40 * changes)
    call_own = naming >= OWN and 1 or 0
    call_notes = print_notes(call_own, call_window, 0, 0)
  end

  -- An absent key is full under the call's quota.
  local capacity, gain, period, window = call_capacity, call_gain, call_period, call_window
  local tokens, fraction, paused, expires, peak, peak_refill = capacity, 0, 0, 0, 0, 0
  local own, notes, old_notes = call_own, call_notes, ''
  local old_tokens, old_fraction, old_paused, refilled_at, fault
  -- `same_quota`: the stored capacity and rate are right. `stale`: a verb that may write has to,
  -- even if it is refused. `unmoved`: the stored balance still describes the key.
  -- `left_behind`: it is idle, though not under the quota that it is stored with.
  local same_quota, stale, unmoved, left_behind

  local hash = pcall('HMGET', key, 'version', 'capacity', 'rate', 'tokens', 'fraction',
    'refilled_at', 'expires_at', 'paused_for', 'quota_notes')
  if hash[1] == '1' then
    local old_capacity, old_gain, old_period = capacity, gain, period
    local old_own, old_window, old_peak, old_peak_refill = call_own, window, 0, 0
    same_quota, old_notes = hash[2] == call_capacity_text and hash[3] == call_rate_text, hash[9] or ''
    if not same_quota then
      old_gain, old_period = string.match(hash[3] or '', '^([1-9]%d*)/([1-9]%d*)us$')
      old_gain, old_period = tonumber(old_gain) or EXACT, tonumber(old_period) or EXACT
      old_capacity = tonumber(string.match(hash[2] or '', '^[1-9]%d*$')) or EXACT
    end
    if old_notes == '' then
      old_own, old_window = 0, 0
    elseif old_notes ~= notes then
      local a, b, c, d = string.match(old_notes, '^own=([01]) window=(%d+) peak=(%d+) peak_refill=(%d+)$')
      old_own, old_window = tonumber(a), tonumber(b) or EXACT
      old_peak, old_peak_refill = tonumber(c) or EXACT, tonumber(d) or EXACT
      if math.max(old_window, old_peak, old_peak_refill) >= EXACT then old_capacity = EXACT end
    end
    refilled_at = tonumber(hash[6])
    old_tokens, old_fraction = parsed[hash[4]] or parse(hash[4]), parsed[hash[5]] or parse(hash[5])
    expires, old_paused = parsed[hash[7]] or parse(hash[7]), not hash[8] and 0 or parse(hash[8])
    if old_tokens and old_fraction and refilled_at and expires and old_paused
      and old_capacity < EXACT and old_gain < EXACT and old_period < EXACT and old_paused < EXACT
      and refilled_at % 1 == 0 and refilled_at >= 0 and refilled_at < 2 * EXACT
      and old_fraction >= 0 and old_fraction < old_period
    then
      -- After the clock steps back, refill goes on from its new reading.
      local elapsed = now - refilled_at
      if elapsed < 0 then elapsed, stale = 0, true end
      if old_paused > elapsed then paused = old_paused - elapsed end

      if same_quota and old_notes == notes and window == 0 then
        -- The usual case. Whether such a key is idle makes no difference.
        tokens, fraction = divide(elapsed, gain, old_fraction, period)
        tokens = old_tokens + tokens
        if tokens >= capacity then tokens, fraction = capacity, 0 end
      else
        local b = { tokens = old_tokens, fraction = old_fraction, age = elapsed, capacity = old_capacity,
          gain = old_gain, period = old_period, window = old_window, peak = old_peak,
          peak_refill = old_peak_refill }
        local idle, converted = paused == 0 and is_idle(b), false
        if old_own == 0 then
          -- A key that is under one of the limiter's earlier quotas goes through the later ones.
          local from = changes
          for change = 1, changes do
            if is_under(b, decode('<ddd', program, first_change + 40 * (change - 1))) then from = change end
          end
          for change = from, changes - 1 do
            if idle then break end
            convert(b, decode('<ddddd', program, first_change + 40 * change))
            idle, converted = paused == 0 and is_idle(b), true
          end
        end

        if idle then
          -- It is the same as absent.
          stale, left_behind = false, converted
        else
          if naming == OWN_IF_IDLE or (naming == UNNAMED and old_own == 1) then
            -- It stays on the quota that it has, and the caller is told which that is.
            capacity, gain, period, window, own = b.capacity, b.gain, b.period, b.window, old_own
            stored_quotas = stored_quotas or {}
            stored_quotas[#stored_quotas + 1] = struct.pack('<dddddd', visit, capacity, gain, period, window, own)
          elseif not is_under(b, capacity, gain, period) then
            -- A key that another process's limiter wrote moves over as of when ours got its quota.
            local age = own + old_own == 0 and decode('<d', program, first_change + 40 * changes - 8) or 0
            convert(b, capacity, gain, period, window, age)
            converted = true
          end
          tokens, fraction = refill(b.tokens, b.fraction, b.age, capacity, gain, period)
          peak, peak_refill, same_quota, unmoved = b.peak, b.peak_refill, not converted, not converted
          notes = print_notes(own, window, peak, peak_refill)
          stale = stale or converted or notes ~= old_notes
        end
      end
    else
      fault = 'DATA a bucket with a missing or malformed field'
    end
  elseif hash.err then
    fault = string.find(hash.err, 'WRONGTYPE') and 'DATA a value that is not a hash' or hash.err
  elseif hash[1] and string.match(hash[1], '^%d%d?%d?$') then
    fault = 'DATA format version ' .. hash[1] .. ', and this release reads version 1'
  elseif redis.call('EXISTS', key) == 1 then
    fault = 'DATA a hash that is not a bucket'
  end

  -- Run the instructions. Each answers with what it got and the balance that it left.
  local start_paused, moved, may_write = paused, false, false
  while true do
    local got, had_tokens, had_fraction = 0, tokens, fraction
    if verb <= UP_TO then
      -- `keep` is owed to waiters, or if negative is the microseconds of refill that may be borrowed.
      local spare = tokens - keep
      if keep < 0 then spare = tokens + divide(-keep, gain, fraction, period) end
      if capacity > MOST then spare = math.huge end
      if paused > 0 or spare < 0 or (verb == COMMIT and blocked) then spare = 0 end
      if verb == UP_TO then
        got = math.min(n, spare)
        tokens = tokens - got
      elseif n <= spare and (n <= capacity or capacity > MOST) then
        got = times
        if verb == TAKE or verb == COMMIT then
          if n * times > spare then got = math.floor(spare / n) end
          tokens = tokens - got * n
        end
      end
      if verb == GATE then blocked = (was_gate and blocked) or got == 0 end
    elseif verb == ADD then
      tokens, fraction = clamp(tokens + n, fraction, capacity, gain, period)
    elseif verb == SET or verb == LOWER then
      if verb == SET or n <= tokens then tokens, fraction = math.min(n, capacity), 0 end
    elseif verb == PAUSE then
      paused = math.max(paused, n)
    elseif verb == RESUME then
      paused = 0
    else
      -- An undo. Without the take, the bucket would have overflowed from the time `keep` on.
      local lost, rest = divide(math.max(now - keep, 0), gain, 0, period)
      if lost < n then
        tokens, fraction = tokens + n - lost, fraction - rest
        if fraction < 0 then tokens, fraction = tokens - 1, fraction + period end
        tokens, fraction = clamp(tokens, fraction, capacity, gain, period)
      end
    end
    if capacity > MOST then tokens, fraction = capacity, 0 end
    moved = moved or tokens ~= had_tokens or fraction ~= had_fraction
    was_gate = verb == GATE
    may_write = may_write or not (was_gate or verb == CHECK)
    answers[answered + 1], answers[answered + 2] = got, tokens
    answers[answered + 3], answers[answered + 4] = fraction, paused
    answered = answered + 4
    if more == 0 then break end
    verb, times, more, new_quota, n, keep, cursor = decode('<BHBBdd', program, cursor)
  end

  -- Write the fields that changed.
  if not fault and (moved or paused ~= start_paused or (stale and may_write)) then
    local at, at_text, lingers, last = now, now_text, 0, 0
    if window + peak > 0 then
      lingers = linger(capacity, window, peak, peak_refill)
      -- A full key that has not moved keeps its old time, which tells how long it has been full.
      if unmoved and not moved and tokens == capacity and refilled_at < now then
        at, at_text, tokens, fraction = refilled_at, hash[6], old_tokens, old_fraction
        if paused > 0 then paused = paused + now - at end
      end
    end
    if not same_quota then
      fields[1], fields[2], fields[3] = 'version', '1', 'capacity'
      fields[4], fields[5], fields[6], last = call_capacity_text, 'rate', call_rate_text, 6
      if capacity ~= call_capacity or gain ~= call_gain or period ~= call_period then
        fields[4], fields[6] = format('%d', capacity), format('%d/%dus', gain, period)
      end
    end
    if notes ~= old_notes then
      fields[last + 1], fields[last + 2], last = 'quota_notes', notes, last + 2
    end
    if tokens ~= old_tokens then
      local text = printed[tokens] or digits(tokens)
      fields[last + 1], fields[last + 2], last = 'tokens', text, last + 2
    end
    if fraction ~= old_fraction then
      local text = printed[fraction] or digits(fraction)
      fields[last + 1], fields[last + 2], last = 'fraction', text, last + 2
    end
    if paused ~= (old_paused or 0) then
      fields[last + 1], fields[last + 2], last = 'paused_for', format('%d', paused), last + 2
    end
    -- The expiry is a whole second, and moves earlier only if it is an hour too late, so most writes
    -- leave it alone. The extra microsecond covers the rounding of this one inexact sum.
    local needed = ((capacity - tokens) * period - fraction) / gain + lingers
    needed = (at + 1 + (paused > needed and paused or needed)) / 1e6
    local second = needed - needed % 1 + 1
    local expiry = (needed > expires or needed < expires - 3600) and (printed[second] or digits(second))
    if expiry then fields[last + 1], fields[last + 2], last = 'expires_at', expiry, last + 2 end
    local written = pcall('HSET', key, 'refilled_at', at_text, unpack(fields, 1, last))
    if expiry and type(written) == 'number' then written = pcall('EXPIREAT', key, expiry) end
    if type(written) == 'table' then fault = written.err end
  elseif left_behind and may_write then
    pcall('EXPIREAT', key, '1')
  end

  if fault then
    reply[#reply + 1], reply[#reply + 2], blocked = visit, fault, true
  end
end

answers[answered + 1] = now
reply[1] = struct.pack('<' .. string.rep('d', answered + 1), unpack(answers, 1, answered + 1))
if stored_quotas then reply[2] = table.concat(stored_quotas) end
return reply
