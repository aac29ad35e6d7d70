//! [`Throttled`]: pacing for `Read` and `Write`.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::Arc;

use crate::clock::{Clock, DefaultClock};
use crate::local::waiting::{self, Piece};
use crate::local::{TokenBucket, verbs};
use crate::word::{Balance, Step};

/// A reader or writer that blocks to keep within a bucket's rate.
///
/// If the bucket has too many waiters, a call fails with an error that wraps the
/// [`Denied`](crate::Denied), and no byte is lost.
///
/// ```
/// use std::io::Write;
/// use tokenwell::{Quota, TokenBucket, io::Throttled};
///
/// let start = std::time::Instant::now();
/// let mut slow = Throttled::new(Vec::new(), TokenBucket::new(Quota::new(100, 10_000.0)?));
/// slow.write_all(&[0; 400])?;
/// assert_eq!(slow.get_ref().len(), 400);
/// assert!(start.elapsed().as_millis() >= 29);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Throttled<T, C: Clock = DefaultClock> {
    pub(super) inner: T,
    pub(super) bucket: Arc<TokenBucket<C>>,
    /// Bytes that were read and are not paid for yet.
    pub(super) unpaid: VecDeque<u8>,
}

impl<T, C: Clock> Throttled<T, C> {
    /// Wraps `inner`. Pass an `Arc` to share the bucket, or to change its quota later.
    pub fn new(inner: T, bucket: impl Into<Arc<TokenBucket<C>>>) -> Self {
        Self { inner, bucket: bucket.into(), unpaid: VecDeque::new() }
    }

    /// The wrapped stream.
    pub fn get_ref(&self) -> &T {
        &self.inner
    }

    /// The wrapped stream. Bytes moved through this are not charged.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.inner
    }

    /// The wrapped stream, and any bytes that were read from it and not yet passed on.
    ///
    /// ```
    /// # use tokenwell::{TokenBucket, io::Throttled};
    /// let slow = Throttled::new(&b"hi"[..], TokenBucket::new("1k/s".parse()?));
    /// assert_eq!(slow.into_parts(), (&b"hi"[..], vec![]));
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    pub fn into_parts(self) -> (T, Vec<u8>) {
        (self.inner, self.unpaid.into())
    }
}

impl<T, C: Clock> Throttled<T, C> {
    /// `len`, or the capacity if that is less.
    pub(super) fn fitting(&self, len: usize) -> usize {
        let scale = self.bucket.update(|balance| Step::Keep(balance.scale));
        if scale.is_unlimited() { len } else { len.min(scale.capacity.try_into().unwrap_or(len)) }
    }

    /// Passes on as many unpaid bytes as `paid` and `buf` allow.
    pub(super) fn deliver(&mut self, mut paid: Paid<C>, buf: &mut [u8]) -> io::Result<usize> {
        let len = paid.len().min(buf.len());
        paid.spend(self.unpaid.read_exact(&mut buf[..len]).map(|()| len))
    }

    /// Returns how many of the bytes just `read` are paid for, and keeps the others for later.
    pub(super) fn keep_unpaid(
        &mut self,
        read: &[u8],
        paid: io::Result<Paid<C>>,
    ) -> io::Result<usize> {
        let len = paid.as_ref().map_or(0, Paid::len);
        self.unpaid.extend(&read[len..]);
        paid?.spend(Ok(len))
    }

    fn pay_blocking(&self, len: usize) -> io::Result<Paid<C>> {
        Paid::new(&self.bucket, waiting::piece_blocking(&*self.bucket, len as u64))
    }
}

impl<T: Read, C: Clock> Read for Throttled<T, C> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        if !self.unpaid.is_empty() {
            return self.deliver(self.pay_blocking(self.unpaid.len().min(buf.len()))?, buf);
        }
        let room = self.fitting(buf.len());
        let read = self.inner.read(&mut buf[..room])?;
        self.keep_unpaid(&buf[..read], self.pay_blocking(read))
    }
}

impl<T: Write, C: Clock> Write for Throttled<T, C> {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        let mut paid = self.pay_blocking(buf.len())?;
        paid.spend(self.inner.write(&buf[..paid.len()]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// Tokens taken for bytes that have yet to move. Dropping it gives back those not spent.
pub(super) struct Paid<C: Clock> {
    pub(super) bucket: Arc<TokenBucket<C>>,
    tokens: u64,
    pub(super) before: Balance,
}

impl<C: Clock> Paid<C> {
    pub(super) fn new(bucket: &Arc<TokenBucket<C>>, piece: Piece) -> io::Result<Self> {
        let (tokens, before) = piece.map_err(io::Error::other)?;
        Ok(Self { bucket: Arc::clone(bucket), tokens, before })
    }

    pub(super) fn len(&self) -> usize {
        self.tokens as usize
    }

    pub(super) fn spend(&mut self, moved: io::Result<usize>) -> io::Result<usize> {
        moved.inspect(|moved| self.tokens = self.tokens.saturating_sub(*moved as u64))
    }
}

impl<C: Clock> Drop for Paid<C> {
    fn drop(&mut self) {
        if self.tokens > 0 {
            verbs::adjust(&*self.bucket, |balance| balance.give_back(self.tokens, self.before));
        }
    }
}
