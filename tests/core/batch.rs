//! `KeyedLimiter::try_acquire_each`.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokenwell::{Clock, KeyedLimiter, ManualClock};

use crate::common::{quota, race, secs, seeds};
use crate::keyed::keyed;

#[test]
fn a_batch_on_a_keyed_limiter_gets_the_verdicts_of_single_calls() {
    let keys: Vec<_> = (0..3000).map(|key| format!("key {key}")).collect();
    for seed in seeds(60) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let max_keys = [5, 100_000][rng.usize(..2)];
        let [(batched, one), (single, other)] = [(); 2].map(|()| keyed::<String>("2/s burst 9"));
        let (batched, single) = (batched.with_max_keys(max_keys), single.with_max_keys(max_keys));
        for _ in 0..30 {
            let (spread, key, event) =
                ([2, 5, 40, 3000][rng.usize(..4)], &*keys[rng.usize(..4)], rng.u8(..6));
            let time = secs(f64::from(rng.u8(..12)) / 2.0);
            for (limiter, clock) in [(&batched, &one), (&single, &other)] {
                match event {
                    0 => limiter.bucket(key).pause_for(time),
                    1 => limiter.bucket_with(key, quota("4/s burst 30")).charge(3),
                    _ => clock.advance(time),
                }
            }
            let length = [0, 1, 31, 32, 33, 64, 700][rng.usize(..7)];
            let requests: Vec<_> =
                (0..length).map(|_| (&*keys[rng.usize(..spread)], rng.u64(..11))).collect();
            let mut expected = requests.iter().map(|(key, n)| single.try_acquire(*key, *n));
            batched.try_acquire_each(requests.iter().copied(), |verdict| {
                let brief = |it: Result<tokenwell::Granted, tokenwell::Denied>| {
                    // The wait for room depends on where each limiter's hasher put the keys.
                    let wait = |no: tokenwell::Denied| no.retry_after().filter(|_| max_keys > 5);
                    it.map(|yes| (yes.remaining(), yes.full_after()))
                        .map_err(|no| (no.reason(), wait(no)))
                };
                assert_eq!(brief(verdict), brief(expected.next().unwrap()), "seed {seed}");
            });
            assert!(expected.next().is_none());
        }
    }
}

#[test]
fn a_keyed_batch_refuses_nothing_because_another_caller_read_the_clock_later() {
    /// Lets another caller in, once, just after a reading.
    struct Overtaken(ManualClock, AtomicBool);
    impl Clock for Overtaken {
        fn now_nanos(&self) -> u64 {
            let now = self.0.now_nanos();
            if self.1.swap(false, Relaxed) {
                self.0.advance(secs(0.5));
                LIMITER.try_acquire(&1, 1).unwrap();
            }
            now
        }
    }
    static CLOCK: LazyLock<Overtaken> =
        LazyLock::new(|| Overtaken(ManualClock::new(), false.into()));
    static LIMITER: LazyLock<KeyedLimiter<u8, &Overtaken>> =
        LazyLock::new(|| KeyedLimiter::with_clock(quota("1/s burst 2"), &*CLOCK));

    LIMITER.try_acquire(&1, 1).unwrap();
    CLOCK.0.advance(secs(1.0));
    CLOCK.1.store(true, Relaxed);
    let mut granted = 0;
    LIMITER.try_acquire_each([(&1, 1)], |verdict| granted += u64::from(verdict.is_ok()));
    assert_eq!((granted, CLOCK.1.load(Relaxed)), (1, false));
}

#[test]
fn a_keyed_batch_holds_back_no_memory_while_the_callers_code_runs() {
    let (limiter, _) = keyed::<u8>("1/s");
    let unpinned = || assert!(!crossbeam_epoch::is_pinned());
    let mut verdicts = 0;
    limiter.try_acquire_each([(&1, 1); 40].into_iter().inspect(|_| unpinned()), |_| {
        unpinned();
        verdicts += 1;
    });
    assert_eq!(verdicts, 40);
}

#[test]
fn keyed_batches_that_race_each_other_and_resizes_grant_each_token_once() {
    let (limiter, _) = keyed::<u64>("1/day burst 7");
    let keys: Vec<u64> = (0..20_000).collect();
    let granted = race(4, |_| {
        let mut granted = 0;
        let requests = keys.iter().flat_map(|key| [(key, 1); 3]);
        limiter.try_acquire_each(requests, |verdict| granted += u64::from(verdict.is_ok()));
        granted
    });
    assert_eq!(granted.iter().sum::<u64>(), 7 * 20_000);
}
