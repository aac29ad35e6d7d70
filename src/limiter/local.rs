//! This crate's limiters as a [`Limiter`].

use std::hash::BuildHasher;

use super::key::Key;
use super::limiter::{Answer, Limiter};
use super::refusal::Refusal;
use crate::clock::Clock;
use crate::local::TokenBucket;
use crate::local::keyed::KeyedLimiter;
use crate::quota::Quota;
#[cfg(feature = "redis")]
use crate::redis;
use crate::wait::Wait;

/// A key's bucket, under `$quota` if there is one. Both keyed limiters lend theirs by these names.
macro_rules! bucket {
    ($limiter:expr, $key:expr, $quota:expr) => {
        match $quota {
            None => $limiter.bucket($key),
            Some(quota) => $limiter.bucket_with($key, *quota),
        }
    };
}

impl<C: Clock + 'static> Limiter for TokenBucket<C> {
    #[inline]
    fn decide(&self, _: &Key, n: u64, quota: Option<&Quota>) -> Answer<'static> {
        Answer::now(match quota {
            None => self.try_acquire(n).map_err(Refusal::Denied),
            Some(_) => Err(Refusal::NotKeyed),
        })
    }

    fn wait<'a>(&'a self, _: &'a Key, n: u64, quota: Option<&'a Quota>, wait: Wait) -> Answer<'a> {
        match quota {
            None => Answer::later(async move { Ok(self.acquire_with(n, wait).await?) }),
            Some(_) => Answer::now(Err(Refusal::NotKeyed)),
        }
    }

    fn set_quota(&self, quota: Quota) {
        self.set_quota(quota);
    }

    fn is_keyed(&self) -> bool {
        false
    }
}

impl<C: Clock + 'static, S: BuildHasher + Send + Sync + 'static> Limiter
    for KeyedLimiter<Key, C, S>
{
    #[inline]
    fn decide(&self, key: &Key, n: u64, quota: Option<&Quota>) -> Answer<'static> {
        Answer::now(bucket!(self, key, quota).try_acquire(n).map_err(Refusal::Denied))
    }

    fn wait<'a>(
        &'a self,
        key: &'a Key,
        n: u64,
        quota: Option<&'a Quota>,
        wait: Wait,
    ) -> Answer<'a> {
        Answer::later(async move { Ok(bucket!(self, key, quota).acquire_with(n, wait).await?) })
    }

    fn set_quota(&self, quota: Quota) {
        self.set_quota(quota);
    }
}

#[cfg(feature = "redis")]
impl Limiter for redis::RedisLimiter {
    fn decide(&self, key: &Key, n: u64, quota: Option<&Quota>) -> Answer<'static> {
        let (limiter, key, quota) = (self.clone(), key.to_string(), quota.copied());
        Answer::later(async move { Ok(bucket!(limiter, &key, &quota).try_acquire(n).await?) })
    }

    fn wait<'a>(
        &'a self,
        key: &'a Key,
        n: u64,
        quota: Option<&'a Quota>,
        wait: Wait,
    ) -> Answer<'a> {
        let key = key.to_string();
        Answer::later(async move { Ok(bucket!(self, &key, quota).acquire_with(n, wait).await?) })
    }

    fn set_quota(&self, quota: Quota) {
        self.set_quota(quota);
    }
}

/// Any error but a refusal means that Redis gave no verdict.
#[cfg(feature = "redis")]
impl From<redis::Error> for Refusal {
    fn from(error: redis::Error) -> Self {
        match error {
            redis::Error::Denied(denied) => Self::Denied(denied),
            error => Self::Outage(error.into()),
        }
    }
}
