//! What every connection of a store is run with.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use crate::clock::Clock;

pub(super) struct ClientSettings {
    pub(super) timeout: Duration,
    pub(super) max_queued: usize,
    /// For work that starts outside any runtime.
    pub(super) runtime: Handle,
    pub(super) clock: Arc<dyn Clock>,
    /// In tests, the script reads `clock` in place of the server's.
    pub(super) clock_is_the_scripts: bool,
}

impl ClientSettings {
    pub(super) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        Handle::try_current().as_ref().unwrap_or(&self.runtime).spawn(task)
    }
}
