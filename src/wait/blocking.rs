//! Parking a thread between polls of a request.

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
