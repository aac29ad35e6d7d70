//! The order among this process's waiters: one queue for each bucket, or list of buckets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use ahash::AHashMap;
use tokio::sync::Notify;

use crate::sync::{Mutex, lock};

#[derive(Default)]
pub(super) struct Queues {
    /// Each is removed with its last waiter.
    queues: Mutex<AHashMap<Vec<String>, RedisQueue>>,
    /// The size of `queues`, so that other calls skip the lock while nobody waits. Relaxed, as it
    /// guards no memory: a stale zero only lets a call pass a waiter that joined at the same moment.
    count: AtomicUsize,
    /// Relaxed, as only the order of its own values matters.
    arrivals: AtomicU64,
}

/// Sorts by lane, the urgent one first, and then by arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    lane: usize,
    arrival: u64,
}

struct RedisQueue {
    waiters: BTreeMap<Place, Member>,
    lanes: [Lane; 2],
}

#[derive(Clone)]
struct Lane {
    len: u32,
    /// The sum of the waiters' costs at each bucket.
    owed: Vec<u128>,
}

struct Member {
    costs: Vec<u64>,
    /// There were tokens for it, so it may ask alongside those ahead.
    called: bool,
    wake: Arc<Notify>,
}

/// A place in a queue, which is given up on drop.
pub(super) struct RedisWaiter<'a> {
    queues: &'a Queues,
    keys: &'a [String],
    place: Place,
    pub(super) wake: Arc<Notify>,
    /// What each bucket has left for those behind, once this waiter is granted.
    pub(super) spare: Option<Vec<u64>>,
}

impl RedisQueue {
    /// What each bucket owes to the lanes up to `lane`.
    fn owed(&self, lane: usize) -> impl Iterator<Item = u64> {
        (0..self.lanes[0].owed.len()).map(move |at| {
            let owed: u128 = self.lanes[..=lane].iter().map(|lane| lane.owed[at]).sum();
            u64::try_from(owed).unwrap_or(u64::MAX)
        })
    }
}

impl Queues {
    pub(super) fn arrive(&self, urgent: bool) -> Place {
        Place { lane: (!urgent).into(), arrival: self.arrivals.fetch_add(1, Relaxed) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    fn visit<T>(&self, keys: &[String], f: impl FnOnce(&RedisQueue) -> T) -> Option<T> {
        if self.is_empty() { None } else { lock(&self.queues).get(keys).map(f) }
    }

    /// The tokens owed to those who wait for this bucket alone.
    pub(super) fn owed(&self, key: &String) -> u64 {
        self.visit(std::slice::from_ref(key), |queue| queue.owed(1).sum()).unwrap_or(0)
    }

    /// What each bucket owes to those whom a newcomer at `place` would be behind.
    pub(super) fn ahead(&self, keys: &[String], place: Place) -> Vec<u64> {
        self.visit(keys, |queue| queue.owed(place.lane).collect()).unwrap_or(vec![0; keys.len()])
    }

    pub(super) fn wake_first(&self, key: &String) {
        self.visit(std::slice::from_ref(key), |queue| {
            queue.waiters.values().take(1).for_each(|first| first.wake.notify_one());
        });
    }

    /// Wakes all who wait for any bucket whose key starts so.
    pub(super) fn wake_all(&self, key_start: &str) {
        for (keys, queue) in lock(&self.queues).iter() {
            if keys.iter().any(|key| key.starts_with(key_start)) {
                queue.waiters.values().for_each(|waiter| waiter.wake.notify_one());
            }
        }
    }

    /// `None` if the lane has `max_waiters` already.
    pub(super) fn join<'a>(
        &'a self,
        keys: &'a [String],
        place: Place,
        costs: Vec<u64>,
        max_waiters: u32,
    ) -> Option<RedisWaiter<'a>> {
        let mut queues = lock(&self.queues);
        if queues.get(keys).map_or(0, |queue| queue.lanes[place.lane].len) >= max_waiters {
            return None;
        }
        let queue = queues.entry(keys.to_vec()).or_insert_with(|| {
            let lane = Lane { len: 0, owed: vec![0; keys.len()] };
            RedisQueue { waiters: BTreeMap::new(), lanes: [lane.clone(), lane] }
        });
        let lane = &mut queue.lanes[place.lane];
        lane.len += 1;
        lane.owed.iter_mut().zip(&costs).for_each(|(owed, cost)| *owed += u128::from(*cost));
        let wake = Arc::new(Notify::new());
        queue.waiters.insert(place, Member { costs, called: false, wake: wake.clone() });
        self.count.store(queues.len(), Relaxed);
        Some(RedisWaiter { queues: self, keys, place, wake, spare: None })
    }
}

impl RedisWaiter<'_> {
    /// Whether this waiter is first or has been called.
    pub(super) fn has_turn(&self) -> bool {
        self.with_queue(|queue| queue.waiters[&self.place].called || self.leads(queue))
    }

    /// Gives up a call after a refusal, and says whether this waiter is first.
    pub(super) fn uncall(&self) -> bool {
        self.with_queue(|queue| {
            queue.waiters.entry(self.place).and_modify(|waiter| waiter.called = false);
            self.leads(queue)
        })
    }

    fn leads(&self, queue: &RedisQueue) -> bool {
        queue.waiters.keys().next() == Some(&self.place)
    }

    fn with_queue(&self, f: impl FnOnce(&mut RedisQueue) -> bool) -> bool {
        lock(&self.queues.queues).get_mut(self.keys).is_some_and(f)
    }
}

impl Drop for RedisWaiter<'_> {
    fn drop(&mut self) {
        let mut queues = lock(&self.queues.queues);
        let Some(queue) = queues.get_mut(self.keys) else { return };
        let led = self.leads(queue);
        let Some(Member { costs, .. }) = queue.waiters.remove(&self.place) else { return };
        let lane = &mut queue.lanes[self.place.lane];
        lane.len -= 1;
        lane.owed.iter_mut().zip(costs).for_each(|(owed, cost)| *owed -= u128::from(cost));

        let Some(first) = queue.waiters.values().next() else {
            queues.remove(self.keys);
            self.queues.count.store(queues.len(), Relaxed);
            if queues.len() < queues.capacity() / 8 {
                queues.shrink_to_fit();
            }
            return;
        };
        if !led || first.called {
            return;
        }
        first.wake.notify_one();
        // All for whom there are tokens ask at once, so a queue moves faster than one a round trip.
        let Some(spare) = &mut self.spare else { return };
        for waiter in queue.waiters.values_mut() {
            if spare.iter().zip(&waiter.costs).any(|(spare, cost)| spare < cost) {
                break;
            }
            spare.iter_mut().zip(&waiter.costs).for_each(|(spare, cost)| *spare -= cost);
            waiter.called = true;
            waiter.wake.notify_one();
        }
    }
}
