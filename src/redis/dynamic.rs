//! [`RedisLimiter`] as a [`Limiter`]. A key's name in Redis is its printed form.

use std::any::Any;
use std::sync::OnceLock;

use super::all_of;
use super::bucket::OwnedBucket;
use super::error::Error;
use super::limiter::RedisLimiter;
use super::request::Request;
use super::script::Report;
use crate::limiter::dynamic::{
    Adjustment, Answer, AnyCost, Kept, Key, Limiter, Refusal, RemoteCost,
};
use crate::quota::Quota;
use crate::verdict::Granted;
use crate::wait::Wait;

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
        let (bucket, paid) = (OwnedBucket::new(self, key, quota), OnceLock::new());
        Ok(AnyCost(Kept::Elsewhere(Box::new(OwnedCost { bucket, tokens: n, paid }))))
    }

    fn default_quota(&self) -> Option<Quota> {
        Some(self.quota())
    }

    fn set_quota(&self, quota: Quota) {
        self.set_quota(quota);
    }
}

struct OwnedCost {
    bucket: OwnedBucket,
    tokens: u64,
    /// Once Redis has granted it, what it said.
    paid: OnceLock<Report>,
}

impl RemoteCost for OwnedCost {
    fn take_all<'a>(&self, costs: &'a [Box<dyn RemoteCost>], wait: Option<Wait>) -> Answer<'a> {
        let typed = |cost: &'a dyn RemoteCost| -> &'a Self {
            (cost as &dyn Any).downcast_ref().expect("no other type has the trait")
        };
        let costs: Vec<_> = costs.iter().map(|cost| typed(&**cost)).collect();
        Answer::later(async move {
            let listed: Vec<_> = costs.iter().map(|it| it.bucket.get().cost(it.tokens)).collect();
            let Some(mut request) = Request::new(&listed)? else { return Ok(Granted::UNLIMITED) };
            request.gives_back = true;
            let heard = &mut vec![None; request.keys.len()];
            let granted = all_of::take(&request, heard, wait).await?;
            for (cost, report) in costs.iter().zip(request.reports(heard)) {
                _ = report.map(|report| cost.paid.set(report));
            }
            Ok(granted)
        })
    }

    fn settle(&self, actual: u64) {
        let bucket = self.bucket.get();
        match self.paid.get() {
            Some(report) => bucket.settle_under(bucket.carried_after(report), self.tokens, actual),
            None => bucket.local().settle(self.tokens, actual),
        }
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
