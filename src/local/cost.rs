//! [`Cost`]: some tokens of a bucket whose type is hidden, so that unlike buckets fit in one list.
#![allow(unsafe_code, reason = "a cost holds any kind of bucket in place, with no allocation")]

use std::any::Any;
use std::fmt;
use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::storage::{Access, Storage};
use super::{verbs, waiting};
use crate::verdict::{Denied, Granted, Verdict};
use crate::wait::{Ticket, Wait, Waiter};
use crate::word::{Balance, Step};

/// What a request on several limits has taken so far.
pub(crate) struct Tally {
    /// The grant with the fewest tokens left.
    pub(crate) tightest: Granted,
    /// The balance that each take was made from, which giving it back needs.
    pub(crate) taken_from: SmallVec<[Balance; 8]>,
}

impl Tally {
    #[inline]
    pub(crate) fn new() -> Self {
        Self { tightest: Granted::UNLIMITED, taken_from: SmallVec::new() }
    }
}

/// What a request on several limits needs of each. [`Storage`] explains the last five.
pub(crate) trait AnyBucket: Send + Sync {
    fn check(&self, n: u64) -> Verdict;
    /// Takes `n`, and adds that to `tally`. Returning the grant would cost as much again in copies.
    fn take(&self, n: u64, tally: &mut Tally) -> Result<(), Denied>;
    /// Undoes a take that was made from the balance `before`.
    fn give_back(&self, n: u64, before: Balance);
    /// Makes the quota that the call names the key's own, as a refused take would have.
    fn adopt_quota(&self);
    /// Refunds or charges the difference, naming the quota only if the key is idle.
    #[cfg(all(feature = "keyed", feature = "tokio"))]
    fn settle(&self, estimated: u64, actual: u64);
    fn waiter(&self, ticket: Ticket, n: u64, wait: Wait) -> Result<Waiter<'_>, Denied>;
    #[cfg(all(feature = "keyed", feature = "tokio"))]
    fn plan(&self) -> Option<crate::quota::Quota>;
    fn key_hash(&self) -> u64;
    fn key(&self) -> Option<Box<dyn Any>>;
    fn has_key(&self, key: Option<&dyn Any>) -> bool;
    fn names_quota(&self) -> bool;
}

/// `S`, with the lifetime for which it is a [`Storage`].
#[repr(transparent)]
struct Erased<'a, S>(S, std::marker::PhantomData<&'a ()>);

impl<'a, S: Storage<'a>> AnyBucket for Erased<'a, S> {
    fn check(&self, n: u64) -> Verdict {
        verbs::check(self.0, n)
    }

    fn take(&self, n: u64, tally: &mut Tally) -> Result<(), Denied> {
        let (granted, before) = self.0.visit(Access::Take(Err), |bucket| {
            bucket
                .take(self.0.clock(), n, |before, step| step.map(|verdict| Ok((verdict?, before))))
        })?;
        if granted.remaining() < tally.tightest.remaining() {
            tally.tightest = granted;
        }
        tally.taken_from.push(before);
        Ok(())
    }

    fn give_back(&self, n: u64, before: Balance) {
        verbs::adjust(self.0, |balance| balance.give_back(n, before));
    }

    #[cfg(all(feature = "keyed", feature = "tokio"))]
    fn settle(&self, estimated: u64, actual: u64) {
        match estimated.checked_sub(actual) {
            Some(unused) => verbs::refund(self.0.naming_only_if_idle(), unused),
            None => verbs::charge(self.0.naming_only_if_idle(), actual - estimated),
        }
    }

    fn adopt_quota(&self) {
        if self.0.names_quota() {
            verbs::adjust(self.0, |_| Step::Keep(()));
        }
    }

    fn waiter(&self, ticket: Ticket, n: u64, wait: Wait) -> Result<Waiter<'_>, Denied> {
        waiting::waiter(self.0, ticket, n, wait)
    }

    #[cfg(all(feature = "keyed", feature = "tokio"))]
    fn plan(&self) -> Option<crate::quota::Quota> {
        self.0.plan()
    }

    fn key_hash(&self) -> u64 {
        self.0.key_hash()
    }

    fn key(&self) -> Option<Box<dyn Any>> {
        self.0.key()
    }

    fn has_key(&self, key: Option<&dyn Any>) -> bool {
        self.0.has_key(key)
    }

    fn names_quota(&self) -> bool {
        self.0.names_quota()
    }
}

/// Room for the largest [`Storage`]: a limiter, a key and a quota.
type Inline = MaybeUninit<[u64; 10]>;

/// What a request costs at one limit in this process. [`AllOf`](crate::AllOf) has an example.
#[derive(Clone, Copy)]
#[must_use = "nothing is taken until an `AllOf` acquires it"]
pub struct Cost<'a> {
    /// Some `S: Storage<'a>`. That is `Copy`, `Send` and `Sync`, so its bytes may be too.
    storage: Inline,
    /// Gives the address of `storage` its type back.
    typed: fn(*const Inline) -> *const (dyn AnyBucket + 'a),
    pub(crate) owner: usize,
    pub(crate) tokens: u64,
}

impl<'a> Cost<'a> {
    #[inline]
    pub(crate) fn new<S: Storage<'a>>(bucket: S, tokens: u64) -> Self {
        const {
            assert!(
                size_of::<S>() <= size_of::<Inline>() && align_of::<S>() <= align_of::<Inline>()
            )
        };
        let mut storage = Inline::uninit();
        // SAFETY: it is large enough and aligned, as asserted above.
        unsafe { storage.as_mut_ptr().cast::<S>().write(bucket) };
        Self {
            storage,
            typed: |storage| storage.cast::<Erased<'a, S>>(),
            owner: bucket.owner(),
            tokens,
        }
    }

    #[inline]
    pub(crate) fn bucket(&self) -> &(dyn AnyBucket + 'a) {
        // SAFETY: `new` wrote a value of the type that `typed` casts to, and nothing changes it.
        unsafe { &*(self.typed)(&self.storage) }
    }
}

impl fmt::Debug for Cost<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cost").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}
