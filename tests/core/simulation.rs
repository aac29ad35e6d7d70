//! Every operation at once, from several threads, checked against the model.
//!
//! Time moves only between rounds, while every thread is at rest, so the grants of a round fall at
//! one known instant. `TOKENWELL_LONG=1` runs a hundred times as many seeds.

use std::future::Future;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fastrand::Rng;
use tokenwell::{AllOf, Cost, KeyedLimiter, ManualClock, Reason, TokenBucket, Wait};

use crate::common::model::{Model, Spec};
use crate::common::{race, seeds};

/// The lone bucket, then three keys.
const LIMITS: usize = 4;

/// Rates are whole units a nanosecond and steps are whole tokens, so the model must match exactly.
const STEP: u64 = 1 << 30;

fn spec(capacity: u64, per_step: u64) -> Spec {
    Spec { capacity, tokens: per_step, nanos: STEP }
}

struct World {
    bucket: TokenBucket<ManualClock>,
    keyed: KeyedLimiter<usize, ManualClock>,
    /// Tokens that left each limit in this round.
    spent: Mutex<[u64; LIMITS]>,
}

/// Evaluates `$body` with `$it` as the limit `$index`.
macro_rules! on {
    ($world:expr, $index:expr, $it:ident => $body:expr) => {
        match $index {
            0 => {
                let $it = &$world.bucket;
                $body
            }
            key => {
                let $it = &$world.keyed.bucket(&key);
                $body
            }
        }
    };
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// A waiting request, polled only when woken, so that a lost wake-up shows as a hang.
struct Task<'a> {
    future: Pin<Box<dyn Future<Output = ()> + Send + 'a>>,
    woken: Arc<Flag>,
}

impl World {
    fn spend(&self, limit: usize, n: u64) {
        self.spent.lock().unwrap()[limit] += n;
    }

    async fn request(&self, key: usize, costs: [u64; 2], wait: Option<Wait>) {
        let bucket = self.keyed.bucket(&key);
        let listed: [Cost; 2] = [self.bucket.cost(costs[0]), bucket.cost(costs[1])];
        let verdict = match (wait, costs) {
            (None, [n, 0]) => self.bucket.try_acquire(n),
            (None, [0, n]) => bucket.try_acquire(n),
            (None, _) => AllOf::new(listed).try_acquire(),
            (Some(wait), [n, 0]) => self.bucket.acquire_with(n, wait).await,
            (Some(wait), [0, n]) => bucket.acquire_with(n, wait).await,
            (Some(wait), _) => AllOf::new(listed).acquire_with(wait).await,
        };
        match verdict {
            Ok(_) => [0, key].into_iter().zip(costs).for_each(|(limit, n)| self.spend(limit, n)),
            Err(denied) if wait.is_some() => {
                assert!(matches!(denied.reason(), Reason::WaitTooLong | Reason::ExceedsCapacity));
            }
            Err(_) => {}
        }
    }

    /// One thread's share of a round: verbs that only spend, in any order.
    fn act<'a>(&'a self, rng: &mut Rng, tasks: &mut Vec<Task<'a>>) {
        for _ in 0..rng.usize(..6) {
            let (limit, n) = (rng.usize(..LIMITS), rng.u64(..5));
            match rng.u8(..12) {
                0 => self.spend(limit, on!(self, limit, it => it.try_acquire_up_to(n))),
                1 => _ = (on!(self, limit, it => it.charge(n)), self.spend(limit, n)),
                2 => _ = on!(self, limit, it => it.check(n)),
                3 => on!(self, limit, it => it.pause_for(Duration::from_nanos(STEP * (n / 3)))),
                4 | 5 if !tasks.is_empty() => drop(tasks.swap_remove(rng.usize(..tasks.len()))),
                _ => {
                    let wait = [Wait::forever(), Wait::up_to(Duration::from_nanos(STEP * n))]
                        [rng.usize(..2)];
                    let wait = [None, Some(wait), Some(wait), Some(wait.urgent())][rng.usize(..4)];
                    let costs = [(); 2].map(|()| rng.u64(..9).saturating_sub(3));
                    let future = Box::pin(self.request(rng.usize(1..LIMITS), costs, wait));
                    tasks.push(Task { future, woken: Arc::new(Flag(AtomicBool::new(true))) });
                }
            }
            poll_woken(tasks);
        }
    }
}

fn poll_woken(tasks: &mut Vec<Task<'_>>) {
    tasks.retain_mut(|Task { future, woken }| {
        let waker = Waker::from(Arc::clone(woken));
        !woken.0.swap(false, SeqCst)
            || future.as_mut().poll(&mut Context::from_waker(&waker)) == Poll::Pending
    });
}

fn simulate(seed: u64) {
    let (rng, clock) = (&mut Rng::with_seed(seed), ManualClock::new());
    let first = spec(8, 2);
    let world = World {
        bucket: TokenBucket::with_clock(first.quota().unwrap(), clock.clone()),
        keyed: KeyedLimiter::with_clock(first.quota().unwrap(), clock.clone()),
        spent: Mutex::default(),
    };
    let mut models = [(); LIMITS].map(|()| Model::new(first));
    let threads = [(); 3].map(|()| Mutex::new((rng.fork(), Vec::new())));
    let is_waiting = || threads.iter().any(|thread| !thread.lock().unwrap().1.is_empty());
    for round in 0.. {
        let busy = round < 60;
        assert!(round < 2000, "a waiter was never served");
        if !busy && !is_waiting() {
            break;
        }
        // A new rate races the other verbs. With the clock still, it cannot change their result.
        let rate = (busy && rng.u8(..4) == 0).then(|| 1 << rng.u32(..3));
        let debts = models.each_ref().map(|model| model.available());
        race(threads.len() + 1, |index| match (threads.get(index), rate) {
            (Some(thread), _) if busy => {
                let (rng, tasks) = &mut *thread.lock().unwrap();
                world.act(rng, tasks);
            }
            (None, Some(rate)) => {
                world.bucket.set_quota(spec(models[0].spec.capacity, rate).quota().unwrap());
                world.keyed.set_quota(spec(models[1].spec.capacity, rate).quota().unwrap());
            }
            _ => {}
        });
        for _ in 0..100 {
            threads.iter().for_each(|thread| poll_woken(&mut thread.lock().unwrap().1));
        }
        let spent = std::mem::take(&mut *world.spent.lock().unwrap());
        for (limit, model) in models.iter_mut().enumerate() {
            model.charge(spent[limit]);
            model.set_spec(spec(model.spec.capacity, rate.unwrap_or(model.spec.tokens)));
            // Waiters may have kept up to 2 ms of refill past the capacity.
            let over = on!(world, limit, it => it.available()) - model.available();
            assert!(
                (0.0..0.2).contains(&over),
                "limit {limit} is off by {over} from {}",
                debts[limit]
            );
            // Verbs that add or set do not commute with the others, so they run alone.
            let n = rng.u64(..10);
            match rng.u8(..if busy { 10 } else { 1 }) {
                1 => _ = (on!(world, limit, it => it.refund(n)), model.refund(n)),
                2 => _ = (on!(world, limit, it => it.set_available(n)), model.set_available(n)),
                3 => _ = (on!(world, limit, it => it.lower_to(n)), model.lower_to(n)),
                _ => {}
            }
        }
        let nanos = STEP * rng.u64(..4);
        clock.advance(Duration::from_nanos(nanos));
        models.iter_mut().for_each(|model| model.advance(nanos));
    }
}

#[test]
fn every_token_is_accounted_for_and_every_waiter_is_served() {
    for seed in seeds(40) {
        assert!(std::panic::catch_unwind(|| simulate(seed)).is_ok(), "seed {seed} failed");
    }
}
