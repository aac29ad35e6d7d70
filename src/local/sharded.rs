//! [`ShardedBucket`]: one limit that many cores spend from without meeting.
//!
//! 1. The word's capacity is the quota's, less all that the stocks can hold. Word and stocks
//!    together therefore never exceed the capacity, also after an idle spell.
//! 2. Tokens move between a stock and the word only while the stock is marked [`MOVING`], so a
//!    batch in flight uses up that stock's room too.
//! 3. A refusal comes only after every stock has been emptied into the word.
//!
//! Stocks are Relaxed except for the mark: a count guards no other memory. Setting the mark is
//! Acquire and clearing it is Release, so one move's change to the word precedes the next move's.

use std::cell::Cell;
use std::fmt;

use crossbeam_utils::CachePadded;

use crate::clock::{Clock, DefaultClock};
use crate::quota::{Quota, Scale};
use crate::sync::{AtomicU64, Ordering, per_thread};
use crate::verdict::{Denied, Granted, Standing, Verdict};
use crate::word::{Balance, Slots, Step, cas};

/// Stocks hold at most one part in this many of the capacity.
const SHARE: u64 = 64;

/// Smaller batches save too few trips to the word to be worth a stock.
const MIN_BATCH: u64 = if cfg!(tokenwell_loom) { 1 } else { 8 };

/// A stock that one thread is filling or emptying. It reads as a negative count.
const MOVING: u64 = u64::MAX;

per_thread! {
    /// Which stock this thread uses. It moves on when it meets another thread there.
    static HOME: Cell<usize> = Cell::new(0);
}

/// One hot limit for many cores. Most calls read no clock and touch no shared cache line.
///
/// Threads spend from stocks, which they draw from the bucket in batches. It never admits more than
/// `C + r*T`, and delivers the full rate however uneven the threads are. It differs from
/// [`TokenBucket`](crate::TokenBucket) in these ways:
///
/// - Stocks take up to 1/64 of the capacity. A burst may fall short by that much, and one request
///   that needs that part is refused as "never".
/// - A refusal has looked in every stock, but can miss a batch that another thread is moving.
/// - A grant's `remaining` is a lower bound, and its `full_after` an upper bound.
///
/// A bucket with a capacity under 1,024 has no stocks, and behaves exactly as `TokenBucket`.
///
/// ```
/// use tokenwell::{Quota, ShardedBucket};
///
/// let bucket = ShardedBucket::new(Quota::per_second(1_000_000)?);
/// std::thread::scope(|scope| {
///     for _ in 0..4 {
///         scope.spawn(|| assert!((0..1000).all(|_| bucket.try_acquire(1).is_ok())));
///     }
/// });
/// # Ok::<(), tokenwell::QuotaError>(())
/// ```
pub struct ShardedBucket<C = DefaultClock> {
    word: CachePadded<AtomicU64>,
    slots: Slots,
    /// None, or a power of two of them.
    stocks: Box<[CachePadded<AtomicU64>]>,
    /// The most that one stock holds.
    batch: u64,
    /// The word's, not the quota's (rule 1).
    scale: Scale,
    quota: Quota,
    clock: C,
}

impl ShardedBucket {
    /// A full bucket on the [`DefaultClock`].
    pub fn new(quota: Quota) -> Self {
        Self::with_clock(quota, DefaultClock::new())
    }
}

impl<C: Clock> ShardedBucket<C> {
    /// A full bucket on `clock`.
    ///
    /// ```
    /// # use tokenwell::{ManualClock, Quota, ShardedBucket};
    /// let bucket = ShardedBucket::with_clock(Quota::per_second(6400)?, ManualClock::new());
    /// let burst = std::iter::from_fn(|| bucket.try_acquire(1).ok()).count();
    /// assert!((6300..=6400).contains(&burst));
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    pub fn with_clock(quota: Quota, clock: C) -> Self {
        let room = quota.scale.capacity / SHARE;
        let count = match (room / MIN_BATCH).checked_ilog2() {
            None | Some(0) => 0,
            Some(bits) => most_stocks().min(1 << bits),
        };
        let batch = room.checked_div(count).unwrap_or(0);
        let scale = Scale { capacity: quota.scale.capacity - batch * count, ..quota.scale };
        Self {
            word: CachePadded::new(AtomicU64::new(
                Balance::full(0, scale, clock.now_nanos()).word().0,
            )),
            slots: Slots::new(scale),
            stocks: (0..count).map(|_| CachePadded::new(AtomicU64::new(0))).collect(),
            batch,
            scale,
            quota,
            clock,
        }
    }

    /// Takes `n` tokens if the bucket and its stocks hold them. It takes no lock and allocates
    /// nothing.
    ///
    /// # Errors
    /// [`Denied`] says why and when to retry. Nothing was taken.
    #[inline]
    pub fn try_acquire(&self, n: u64) -> Result<Granted, Denied> {
        let home = HOME.with(Cell::get);
        let Some(stock) = self.stocks.get(home & self.stocks.len().wrapping_sub(1)) else {
            return cas::out_of_line(move || self.update(move |balance| balance.take(n)));
        };
        let held = stock.load(Ordering::Relaxed);
        if held as i64 > 0 && held >= n {
            if stock.compare_exchange(held, held - n, Ordering::Relaxed, Ordering::Relaxed).is_ok()
            {
                return Ok(self.granted(held - n));
            }
            HOME.with(|cell| cell.set(home.wrapping_add(1)));
        }
        self.take_from_word(stock, held, n)
    }

    #[inline(never)]
    fn take_from_word(&self, stock: &AtomicU64, held: u64, n: u64) -> Verdict {
        // A bucket that is running low serves calls itself, and keeps no tokens aside.
        let small = (1..=self.batch / 2).contains(&n) && held < n;
        let direct = self.update(move |balance| match balance.whole_tokens().checked_sub(n) {
            Some(spare) if small && spare >= self.batch => Step::Keep(None),
            None if n <= self.scale.capacity && self.is_stocked() => Step::Keep(None),
            _ => balance.take(n).map(Some),
        });
        direct.unwrap_or_else(|| {
            cas::out_of_line(move || if small { self.draw(stock, held, n) } else { self.gather(n) })
        })
    }

    /// The quota that the bucket was made with.
    ///
    /// ```
    /// # use tokenwell::{Quota, ShardedBucket};
    /// assert_eq!(ShardedBucket::new(Quota::per_second(5000)?).quota().capacity(), 5000);
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    pub fn quota(&self) -> Quota {
        self.quota
    }

    #[inline(always)]
    fn update<T>(&self, verb: impl Fn(Balance) -> Step<T>) -> T {
        cas::update(&self.word, &self.slots, &self.clock, verb).expect("only keys are retired")
    }

    /// A grant from a stock. The word is not read, so it counts as empty.
    #[inline(always)]
    fn granted(&self, remaining: u64) -> Granted {
        let scale = self.scale;
        Granted::new(Standing {
            remaining,
            capacity: scale.capacity,
            missing: scale.full(),
            pace: scale.pace(0),
        })
    }

    #[inline(always)]
    fn is_stocked(&self) -> bool {
        self.stocks.iter().any(|stock| stock.load(Ordering::Relaxed) as i64 > 0)
    }

    /// Takes `n` from the word, and with it what tops up `stock` from `held`.
    fn draw(&self, stock: &AtomicU64, held: u64, n: u64) -> Verdict {
        if stock.compare_exchange(held, MOVING, Ordering::Acquire, Ordering::Relaxed).is_ok() {
            let drawn = self.update(|balance| balance.take(n + self.batch - held));
            stock.store(if drawn.is_ok() { self.batch } else { held }, Ordering::Release);
            if drawn.is_ok() {
                return drawn;
            }
        }
        self.gather(n)
    }

    /// Takes `n` from the word, emptying stocks into it for as long as it is short (rule 3).
    fn gather(&self, n: u64) -> Verdict {
        let mark = |held| (held as i64 > 0).then_some(MOVING);
        for stock in &self.stocks {
            match self.update(|balance| balance.take(n)) {
                Err(_) if n <= self.scale.capacity => {}
                verdict => return verdict,
            }
            if let Ok(held) = stock.fetch_update(Ordering::Acquire, Ordering::Relaxed, mark) {
                // What the word has no room for stays in the stock.
                let left = self.update(|balance| {
                    let moved = held.min(self.scale.capacity - balance.whole_tokens());
                    balance.refund(moved).map(|()| held - moved)
                });
                stock.store(left, Ordering::Release);
            }
        }
        self.update(|balance| balance.take(n))
    }
}

/// One stock for each core, rounded up to a power of two, and at least two.
fn most_stocks() -> u64 {
    // Asking the OS reads several files, so ask once.
    static CORES: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    if cfg!(tokenwell_loom) { 2 } else { CORES.next_power_of_two().max(2) as u64 }
}

impl<C> fmt::Debug for ShardedBucket<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedBucket")
            .field("quota", &self.quota)
            .field("stocks", &self.stocks.len())
            .finish_non_exhaustive()
    }
}
