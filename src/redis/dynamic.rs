//! [`RedisLimiter`] as a [`Limiter`]. A key's name in Redis is its printed form.

use std::any::Any;

use super::bucket::RedisBucket;
use super::error::Error;
use super::limiter::RedisLimiter;
use crate::limiter::AllOf;
use crate::limiter::dynamic::{
    Adjustment, Answer, AnyCost, Kept, Key, Limiter, Refusal, RemoteCost,
};
use crate::quota::Quota;
use crate::wait::Wait;

/// A [`RedisBucket`] that borrows nothing.
struct OwnedBucket {
    limiter: RedisLimiter,
    key: String,
    quota: Option<Quota>,
}

impl OwnedBucket {
    fn new(limiter: &RedisLimiter, key: &Key, quota: Option<&Quota>) -> Self {
        Self { limiter: limiter.clone(), key: key.to_string(), quota: quota.copied() }
    }

    fn get(&self) -> RedisBucket<'_> {
        RedisBucket { limiter: &self.limiter, key: &self.key, quota: self.quota }
    }
}

impl Limiter for RedisLimiter {
    fn decide(&self, key: &Key, n: u64, quota: Option<&Quota>) -> Answer<'static> {
        let bucket = OwnedBucket::new(self, key, quota);
        Answer::later(async move { Ok(bucket.get().try_acquire(n).await?) })
    }

    fn wait<'a>(
        &'a self,
        key: &'a Key,
        n: u64,
        quota: Option<&'a Quota>,
        wait: Wait,
    ) -> Answer<'a> {
        let bucket = OwnedBucket::new(self, key, quota);
        Answer::later(async move { Ok(bucket.get().acquire_with(n, wait).await?) })
    }

    fn decide_up_to(&self, key: &Key, n: u64, quota: Option<&Quota>) -> Answer<'static, u64> {
        let bucket = OwnedBucket::new(self, key, quota);
        Answer::later(async move { Ok(bucket.get().try_acquire_up_to(n).await?) })
    }

    fn ask(&self, key: &Key, n: u64, quota: Option<&Quota>) -> Answer<'static> {
        let bucket = OwnedBucket::new(self, key, quota);
        Answer::later(async move { Ok(bucket.get().check(n).await?) })
    }

    fn balance(&self, key: &Key, quota: Option<&Quota>) -> Answer<'static, f64> {
        let bucket = OwnedBucket::new(self, key, quota);
        Answer::later(async move { Ok(bucket.get().available().await?) })
    }

    fn adjust(&self, key: &Key, change: Adjustment, quota: Option<&Quota>) -> Answer<'static, ()> {
        let bucket = OwnedBucket::new(self, key, quota);
        Answer::later(async move {
            let bucket = bucket.get();
            Ok(match change {
                Adjustment::Refund(n) => bucket.refund(n).await,
                Adjustment::Charge(n) => bucket.charge(n).await,
                Adjustment::SetAvailable(n) => bucket.set_available(n).await,
                Adjustment::LowerTo(n) => bucket.lower_to(n).await,
                Adjustment::PauseFor(duration) => bucket.pause_for(duration).await,
                Adjustment::Resume => bucket.resume().await,
            }?)
        })
    }

    fn cost_at<'a>(
        &'a self,
        key: &'a Key,
        n: u64,
        quota: Option<&Quota>,
    ) -> Result<AnyCost<'a>, Refusal> {
        Ok(AnyCost(Kept::Elsewhere(Box::new(OwnedCost(OwnedBucket::new(self, key, quota), n)))))
    }

    fn set_quota(&self, quota: Quota) {
        self.set_quota(quota);
    }
}

struct OwnedCost(OwnedBucket, u64);

impl RemoteCost for OwnedCost {
    fn take_all<'a>(&self, costs: &'a [Box<dyn RemoteCost>], wait: Option<Wait>) -> Answer<'a> {
        let typed = costs.iter().map(|cost| {
            let Self(bucket, n) =
                (&**cost as &dyn Any).downcast_ref().expect("no other type has the trait");
            bucket.get().cost(*n)
        });
        let all = AllOf::new(typed.collect::<Vec<_>>());
        Answer::later(async move {
            Ok(match wait {
                None => all.try_acquire().await,
                Some(wait) => all.acquire_with(wait).await,
            }?)
        })
    }

    fn settle(&self, estimated: u64, actual: u64) {
        let bucket = self.0.get();
        bucket.settle_under(bucket.carried().only_if_idle(), estimated, actual);
    }
}

/// Any error but a refusal means that Redis gave no verdict.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Denied(denied) => Self::Denied(denied),
            error => Self::Outage(error.into()),
        }
    }
}
