//! What every connection of a store is run with.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use crate::clock::Clock;

pub(super) struct ClientSettings {
    pub(super) timeout: Duration,
    pub(super) max_queued: usize,
    /// For work that starts outside any runtime.
    pub(super) runtime: Handle,
    pub(super) script_clock: Option<Arc<dyn Clock>>,
}

impl ClientSettings {
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        Handle::try_current().as_ref().unwrap_or(&self.runtime).spawn(task);
    }

    /// The time that replaces the server's, in microseconds.
    pub(super) fn now(&self) -> Option<u64> {
        self.script_clock.as_ref().map(|clock| clock.now_nanos() / 1000)
    }
}
