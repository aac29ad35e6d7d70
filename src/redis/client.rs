//! What the limiters of one store share: its servers, its queues and its recent refusals.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::error::Error;
use super::key;
use super::queue::Queues;
use super::refusals::Refusals;
use super::router::{Admitted, Router};
use super::script::{Instruction, Report};

pub(super) struct Client {
    pub(super) router: Arc<Router>,
    pub(super) refusals: Refusals,
    pub(super) queues: Queues,
    /// Has a receiver for each settlement on its way.
    pub(super) settling: watch::Sender<()>,
    pub(super) prefix: String,
}

impl Client {
    /// Admits a call that may change a balance in any way. `direct` is as for [`Router::admit`].
    fn admit(&self, instructions: &Arc<[Instruction]>, direct: bool) -> Result<Admitted, Error> {
        let admitted = self.router.admit(instructions.clone(), direct);
        instructions
            .iter()
            .for_each(|instruction| self.refusals.forget(key::split(&instruction.key)));
        admitted
    }

    pub(super) async fn run(&self, instructions: Arc<[Instruction]>) -> Result<Vec<Report>, Error> {
        self.finish(&instructions, self.admit(&instructions, true)?).await
    }

    /// Sends a call ahead of all later ones, with no need to await it. `flush` waits for it.
    pub(super) fn send_later(
        self: &Arc<Self>,
        instructions: Arc<[Instruction]>,
        on_error: impl FnOnce(Error) + Send + 'static,
    ) -> Option<JoinHandle<()>> {
        let admitted = match self.admit(&instructions, false) {
            Ok(admitted) => admitted,
            Err(error) => {
                on_error(error);
                return None;
            }
        };
        let (client, settling) = (self.clone(), self.settling.subscribe());
        Some(self.router.settings.spawn(async move {
            match client.finish(&instructions, admitted).await {
                Ok(_) => instructions.iter().for_each(|it| client.queues.wake_first(&it.key)),
                Err(error) => on_error(error),
            }
            drop(settling);
        }))
    }

    async fn finish(
        &self,
        instructions: &[Instruction],
        call: Admitted,
    ) -> Result<Vec<Report>, Error> {
        let answers = self.router.finish(call).await;
        instructions
            .iter()
            .for_each(|instruction| self.refusals.forget(key::split(&instruction.key)));
        answers
    }
}
