//! Parking a thread between polls of a request.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};

use super::waiter::{Taken, Waiter, poll};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(crate) fn block_on(waiters: &mut [Waiter<'_>]) -> Taken {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match poll(waiters, &waker) {
            Break(taken) => return taken,
            Continue(Some(timer)) => thread::park_timeout(timer),
            Continue(None) => thread::park(),
        }
    }
}
