//! `BareBucket`, buckets made at compile time, and saving a lone bucket.

use std::time::Duration;

use tokenwell::{BareBucket, ManualClock, Quota, SavedBucket, TokenBucket};

use crate::common::model::{Spec, any_size};
use crate::common::{assert_near, quota, race, secs, seeds};

#[test]
fn times_in_any_order_mint_nothing() {
    let quota = quota("1/ms burst 20");
    for seed in seeds(200) {
        let (bucket, mut rng) = (BareBucket::new(), fastrand::Rng::with_seed(seed));
        let (origin, jitter) = (any_size(&mut rng, 1 << 62), any_size(&mut rng, 1 << 30));
        let times: Vec<_> =
            (0..500).map(|step| origin + step * 100_000 + rng.u64(..=jitter)).collect();
        let granted: u64 =
            times.iter().map(|now| bucket.try_acquire_up_to(rng.u64(..30), &quota, *now)).sum();
        let span = times.iter().max().unwrap() - times.iter().min().unwrap();
        assert!((20..=20 + span.div_ceil(1_000_000)).contains(&granted), "seed {seed}: {granted}");
    }
}

#[test]
fn racing_threads_share_a_new_bucket_exactly() {
    let (buckets, quota) = ([const { BareBucket::new() }; 2000], quota("5/day"));
    let granted =
        race(4, |_| buckets.iter().map(|it| it.try_acquire_up_to(2, &quota, 7)).sum::<u64>());
    assert_eq!(granted.iter().sum::<u64>(), 2000 * 5);
}

#[test]
fn another_quota_neither_panics_nor_overfills_and_setting_the_balance_mends_it() {
    let (bucket, rng) = (BareBucket::new(), &mut fastrand::Rng::with_seed(8));
    for _ in seeds(20_000) {
        let quota =
            Spec::random(rng).quota().filter(|_| rng.u8(..20) > 0).unwrap_or(Quota::unlimited());
        let [n, now] = [(); 2].map(|()| any_size(rng, u64::MAX));
        match rng.u8(..6) {
            0 => bucket.refund(n, &quota, now),
            1 => bucket.charge(n, &quota, now),
            2 => bucket.lower_to(n, &quota, now),
            3 => assert!(bucket.try_acquire_up_to(n, &quota, now) <= n.min(quota.capacity())),
            4 => {
                assert!(!format!("{:?} {bucket:?}", bucket.try_acquire(n, &quota, now)).is_empty())
            }
            _ => {
                bucket.set_available(1, &quota, now);
                assert!(quota.is_unlimited() || bucket.available(&quota, now) == 1.0);
            }
        }
        assert!(quota.is_unlimited() || bucket.available(&quota, now) <= quota.capacity() as f64);
    }
}

#[test]
fn a_bare_balance_moves_to_another_clock_and_another_quota() {
    let (old, new) = (quota("2/s burst 10"), quota("1/s burst 3"));
    let (saved, mut restored) = (BareBucket::new(), BareBucket::new());
    saved.charge(15, &old, 9_000_000_000);
    restored.restore(saved.available(&old, 9_250_000_000), secs(1.0), &old, 0).unwrap();
    restored.change_quota(&old, &new, 500_000_000);
    assert_near(restored.available(&new, 1_500_000_000), -0.5);
}

#[test]
fn quotas_and_buckets_are_made_at_compile_time() {
    const MATCHED: Quota = match Quota::per_hour(5) {
        Ok(quota) => quota,
        Err(_) => panic!(),
    };
    const HARD: Quota = Quota::expect(Quota::at_most(60, Duration::from_secs(60), 5));
    static BUCKET: TokenBucket = TokenBucket::const_new(MATCHED);
    assert_eq!([MATCHED, HARD], ["5/h", "at most 60/min burst 5"].map(quota));
    assert_eq!(race(4, |_| BUCKET.try_acquire_up_to(2)).iter().sum::<u64>(), 5);
}

#[test]
fn a_saved_bucket_comes_back_with_its_fraction_debt_and_pause() {
    let bucket = |text| TokenBucket::with_clock(quota(text), ManualClock::new());
    let old = bucket("2/s burst 10");
    old.charge(15);
    old.pause_for(secs(30.0));
    let saved = old.save();
    #[cfg(feature = "serde")]
    let saved = {
        let json = r#"{"available":-5.0,"paused_for":{"secs":30,"nanos":0}}"#;
        assert_eq!(serde_json::to_string(&saved).unwrap(), json);
        serde_json::from_str(json).unwrap()
    };
    let new = bucket("2/s burst 10");
    new.restore(&saved, secs(0.25)).unwrap();
    new.restore(&bucket("unlimited").save(), Duration::ZERO).unwrap();
    assert_near(new.available(), -4.5);
    assert_eq!(new.try_acquire(1).unwrap_err().retry_after(), Some(secs(29.75)));
    assert!(new.restore(&SavedBucket { available: f64::NAN, ..saved }, Duration::ZERO).is_err());
}
