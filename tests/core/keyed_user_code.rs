//! Keys whose `Clone` and `Drop` do awkward things. `scripts/sanitize` looks here for leaks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use tokenwell::{KeyedLimiter, ManualClock};

use crate::common::{quota, secs};
use crate::keyed::keyed;

#[test]
fn every_key_is_dropped_with_its_limiter() {
    let (limiter, _) = keyed::<Arc<u8>>("1/s");
    let key = Arc::new(1);
    limiter.bucket_with(&key, quota("2/s")).charge(1);
    assert_eq!(Arc::strong_count(&key), 2);
    drop(limiter);
    assert_eq!(Arc::strong_count(&key), 1);
}

#[test]
fn a_key_that_panics_in_a_resize_loses_no_balance() {
    static ARMED: AtomicBool = AtomicBool::new(false);
    #[derive(PartialEq, Eq, Hash)]
    struct Fragile(u32);
    impl Clone for Fragile {
        fn clone(&self) -> Self {
            assert!(self.0 >= 2000 || !ARMED.swap(false, SeqCst));
            Self(self.0)
        }
    }
    let (limiter, _) = keyed::<Fragile>("1/s");
    (0..2000).for_each(|key| limiter.bucket(&Fragile(key)).charge(1));
    ARMED.store(true, SeqCst);
    let insert = |key| catch_unwind(AssertUnwindSafe(|| limiter.try_acquire(&Fragile(key), 1)));
    assert_eq!((2000..20_000).filter(|key| insert(*key).is_err()).count(), 1);
    assert!((0..2000).all(|key| limiter.try_acquire(&Fragile(key), 1).is_err()));
}

#[test]
fn a_key_that_panics_as_it_is_added_takes_no_place() {
    #[derive(PartialEq, Eq, Hash)]
    struct Fragile(u32);
    impl Clone for Fragile {
        fn clone(&self) -> Self {
            assert_ne!(self.0, 0);
            Self(self.0)
        }
    }
    let limiter = keyed::<Fragile>("1/s").0.with_max_keys(1);
    assert!(catch_unwind(AssertUnwindSafe(|| limiter.try_acquire(&Fragile(0), 1))).is_err());
    assert!(limiter.is_empty() && limiter.try_acquire(&Fragile(1), 1).is_ok());
}

/// A key that runs `on_drop` when a copy that the limiter made is dropped.
struct Noisy {
    id: u64,
    is_copy: bool,
    on_drop: fn(u64),
}

impl Clone for Noisy {
    fn clone(&self) -> Self {
        Self { id: self.id, is_copy: true, on_drop: self.on_drop }
    }
}

impl Drop for Noisy {
    fn drop(&mut self) {
        if self.is_copy {
            (self.on_drop)(self.id);
        }
    }
}

impl PartialEq for Noisy {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Noisy {}

impl std::hash::Hash for Noisy {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

#[test]
fn a_keys_drop_may_call_a_limiter() {
    static OTHER: LazyLock<KeyedLimiter<u64, ManualClock>> = LazyLock::new(|| keyed("1/day").0);
    let on_drop = |id| {
        OTHER.bucket(&id).charge(1);
        assert!(OTHER.quota().capacity() > 0);
    };
    let (limiter, clock) = keyed::<Noisy>("1000/s");
    for id in 0..60_000 {
        limiter.try_acquire(&Noisy { id, is_copy: false, on_drop }, 1).unwrap();
        // The other limiter's own growth and changes free garbage too, this one's included.
        OTHER.bucket(&!id).charge(1);
        if id % 5000 == 0 {
            OTHER.set_quota(quota(["1/day", "2/week"][id as usize / 5000 % 2]));
            clock.advance(secs(2.0));
        }
    }
    drop(limiter);
    assert!(OTHER.bucket(&59_999).check(2).is_err(), "the last key was not dropped");
}

#[test]
fn a_keys_drop_that_panics_disturbs_no_call_and_no_balance() {
    static DROPPED: AtomicBool = AtomicBool::new(false);
    let on_drop = |id| {
        if id % 50 == 0 {
            DROPPED.store(true, SeqCst);
            // As a panic, without the hook's message.
            std::panic::resume_unwind(Box::new(()));
        }
    };
    let (limiter, _) = keyed::<Noisy>("1/day burst 5");
    let key = |id| Noisy { id, is_copy: false, on_drop };
    for id in 0..12_000 {
        limiter.try_acquire(&key(id), 5).unwrap();
        if id % 300 == 0 {
            limiter.set_quota(quota(["1/s burst 5", "1/day burst 5"][id as usize / 300 % 2]));
        }
    }
    assert!((0..12_000).all(|id| limiter.bucket(&key(id)).available() == 0.0));
    drop(limiter);
    assert!(DROPPED.load(SeqCst));
}

#[test]
fn replaced_tables_and_evicted_keys_are_freed_while_the_limiter_lives() {
    let (limiter, clock) = keyed::<(u64, Arc<()>)>("1/s");
    let (copies, plan) = (Arc::new(()), quota("2/s"));
    for id in 0..20_000 {
        let key = (id, Arc::clone(&copies));
        [limiter.bucket(&key), limiter.bucket_with(&key, plan)][id as usize % 2].charge(1);
    }
    clock.advance(secs(10.0));
    // Other tests' threads can hold an epoch back, but not for ever.
    let start = std::time::Instant::now();
    while Arc::strong_count(&copies) > 1 {
        limiter.try_acquire(&(0, Arc::new(())), 0).unwrap();
        assert!(start.elapsed() < secs(60.0), "{} keys are left", Arc::strong_count(&copies));
    }
}
