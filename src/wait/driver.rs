//! The two ways to sleep between polls of a request: parking a thread, and a tokio timer.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};

use super::seat::{Seat, Taken, poll};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(crate) fn block_on(seats: &mut [Seat<'_>]) -> Taken {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match poll(seats, &waker) {
            Break(taken) => return taken,
            Continue(Some(timer)) => thread::park_timeout(timer),
            Continue(None) => thread::park(),
        }
    }
}

#[cfg(feature = "tokio")]
pub(crate) async fn wait_on(seats: &mut [Seat<'_>]) -> Taken {
    use std::task::Poll;

    // Boxed, as only the next in line and those with a deadline ever have one.
    let mut sleep = None;
    std::future::poll_fn(|context| {
        loop {
            sleep = match poll(seats, context.waker()) {
                Break(taken) => return Poll::Ready(taken),
                Continue(timer) => timer.map(|timer| Box::pin(tokio::time::sleep(timer))),
            };
            if sleep.as_mut().is_none_or(|sleep| sleep.as_mut().poll(context).is_pending()) {
                return Poll::Pending;
            }
        }
    })
    .await
}
