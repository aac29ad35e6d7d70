//! One server: its connection, and the calls that wait to go out on it.
//!
//! A call that finds the node idle is sent by its own task. Any other joins a queue, and a pump
//! task sends all that gather during one round trip as one script run, so merging needs no timer.
//! While the server is down a reconnecting task dials it, and calls fail at once.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::aio::MultiplexedConnection;
use redis::cluster_routing::Slot;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};

use super::dial::Target;
use super::error::{Error, Outage};
use super::exchange::{self, Fault, Health, Reply};
use super::script::{Instruction, MAX_INSTRUCTIONS, Run};
use super::settings::ClientSettings;
use crate::sync::{Mutex, MutexGuard, lock};

/// Batches in flight. With two, the server works on one while callers refill the other.
const WINDOW: usize = 2;
/// The most calls in a batch, which bounds how long a run holds up the server.
const BATCH: usize = 128;
/// The pauses between dials double from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LAST_PAUSE: Duration = Duration::from_millis(500);

/// All the servers of a store, as one of them needs to know them.
pub(super) trait Fleet: Send + Sync {
    fn is_cluster(&self) -> bool;

    /// Takes in the reply that `source` gave to `CLUSTER SLOTS`, and forgets servers that have left.
    fn learn(&self, source: &Target, slots: &redis::Value);

    fn has(&self, server: &Target) -> bool;

    /// Takes note that a server has come up, or has been found to be down.
    fn on_link_change(&self);
}

/// A call on its way to a server.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) instructions: Arc<[Instruction]>,
    /// It must have a script run to itself.
    pub(super) alone: bool,
    /// It follows a [`Fault::Ask`].
    pub(super) asking: bool,
}

/// How a call was admitted.
pub(super) enum Admission {
    Direct(Connection),
    Queued(oneshot::Receiver<Reply>),
}

#[derive(Clone)]
pub(super) struct Connection {
    inner: MultiplexedConnection,
    /// Tells a late report about an earlier connection from one about this.
    serial: u64,
}

enum Link {
    Idle,
    Dialing,
    Up(Connection),
    Down(Outage),
}

struct NodeState {
    link: Link,
    serial: u64,
    queue: VecDeque<(Call, oneshot::Sender<Reply>)>,
    /// A direct call is out. A cancelled one leaves this set, so that the next call goes through
    /// the pump, which notices a silent connection however impatient its callers are.
    direct: bool,
    pumping: bool,
    /// Set while the pump has room for another batch.
    pump: Option<Waker>,
}

pub(super) struct Node {
    pub(super) target: Target,
    settings: Arc<ClientSettings>,
    fleet: Weak<dyn Fleet>,
    state: Mutex<NodeState>,
    dialed: Notify,
}

impl Node {
    pub(super) fn new(
        target: Target,
        settings: Arc<ClientSettings>,
        fleet: Weak<dyn Fleet>,
    ) -> Arc<Self> {
        let state = Mutex::new(NodeState {
            link: Link::Idle,
            serial: 0,
            queue: VecDeque::new(),
            direct: false,
            pumping: false,
            pump: None,
        });
        Arc::new(Self { target, settings, fleet, state, dialed: Notify::new() })
    }

    /// Why the server is known to be down, if it is.
    pub(super) fn outage(&self) -> Option<Outage> {
        match &lock(&self.state).link {
            Link::Down(outage) => Some(outage.clone()),
            _ => None,
        }
    }

    /// Dials a new node, and returns once it is up or known to be down.
    pub(super) async fn start(self: &Arc<Self>) {
        let dialed = self.dialed.notified();
        self.start_reconnecting(lock(&self.state), Link::Dialing);
        dialed.await;
    }

    pub(super) fn silence(&self) -> Outage {
        Outage::new(&self.target, format_args!("no reply within {:?}", self.settings.timeout))
    }

    /// Gives `call` its place, at once. Only a caller who goes straight on to
    /// [`send_directly`](Self::send_directly) may pass `direct`.
    pub(super) fn admit(self: &Arc<Self>, call: &Call, direct: bool) -> Result<Admission, Error> {
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        match &state.link {
            Link::Down(outage) => Err(Error::Outage(outage.clone())),
            Link::Up(link)
                if direct && !state.direct && !state.pumping && state.queue.is_empty() =>
            {
                state.direct = true;
                Ok(Admission::Direct(link.clone()))
            }
            _ if state.queue.len() >= self.settings.max_queued => Err(Error::Overloaded),
            _ => {
                let (sender, receiver) = oneshot::channel();
                state.queue.push_back((call.clone(), sender));
                self.advance(guard);
                Ok(Admission::Queued(receiver))
            }
        }
    }

    pub(super) async fn send_directly(self: &Arc<Self>, link: Connection, call: &Call) -> Reply {
        let mut reply = Ok(Vec::new());
        self.round_trip(link, std::slice::from_ref(call), |delivered| reply = delivered).await;
        lock(&self.state).direct = false;
        reply
    }

    /// Does whatever the queue needs next. Tasks are spawned with the lock released, because a
    /// runtime that has shut down drops them on the spot, and dropping one takes the lock.
    fn advance(self: &Arc<Self>, mut state: MutexGuard<'_, NodeState>) {
        match &state.link {
            _ if state.queue.is_empty() => {}
            Link::Dialing => {}
            Link::Idle => self.start_reconnecting(state, Link::Dialing),
            Link::Down(outage) => {
                let fault = Fault::from(outage.clone());
                for (_, sender) in std::mem::take(&mut state.queue) {
                    let _ = sender.send(Err(fault.clone()));
                }
            }
            Link::Up(_) if state.pumping => state.pump.take().map_or((), Waker::wake),
            Link::Up(_) => {
                state.pumping = true;
                drop(state);
                let duty = Duty { node: self.clone(), undo: Some(|state| state.pumping = false) };
                self.settings.spawn(duty.pump());
            }
        }
    }

    fn start_reconnecting(self: &Arc<Self>, mut state: MutexGuard<'_, NodeState>, link: Link) {
        let first_try = matches!(link, Link::Dialing);
        state.link = link;
        self.advance(state);
        let duty = Duty { node: self.clone(), undo: Some(|state| state.link = Link::Idle) };
        self.settings.spawn(duty.reconnect(first_try));
    }

    fn set_link(self: &Arc<Self>, link: Link) {
        let mut state = lock(&self.state);
        state.link = link;
        self.advance(state);
        self.fleet.upgrade().inspect(|fleet| fleet.on_link_change());
        self.dialed.notify_waiters();
    }

    fn report(self: &Arc<Self>, serial: u64, health: Health) {
        if matches!(health, Health::Sound) {
            return;
        }
        let state = lock(&self.state);
        if !matches!(&state.link, Link::Up(link) if link.serial == serial) {
            return;
        }
        if let Health::Useless(outage) = health {
            self.start_reconnecting(state, Link::Down(outage));
            self.fleet.upgrade().inspect(|fleet| fleet.on_link_change());
        } else {
            // Without waiting for a call, so that a store which nobody calls still knows if it is up.
            self.start_reconnecting(state, Link::Dialing);
        }
    }

    async fn dial(self: &Arc<Self>) -> Result<Connection, Outage> {
        let serial = {
            let mut state = lock(&self.state);
            state.serial += 1;
            state.serial
        };
        let node = Arc::downgrade(self);
        let on_close =
            move || node.upgrade().map_or((), |node| node.report(serial, Health::Closed));
        let mut inner = self.target.dial(self.settings.timeout, on_close).await?;
        self.learn_slots(&mut inner).await?;
        Ok(Connection { inner, serial })
    }

    /// Asks this server again who has which slots, in the background.
    pub(super) fn learn_slots_again(self: &Arc<Self>) {
        let state = lock(&self.state);
        match &state.link {
            Link::Up(link) => {
                let (node, mut connection) = (self.clone(), link.inner.clone());
                drop(state);
                self.settings.spawn(async move { drop(node.learn_slots(&mut connection).await) });
            }
            Link::Idle => self.start_reconnecting(state, Link::Dialing),
            Link::Dialing | Link::Down(_) => {}
        }
    }

    async fn learn_slots(&self, inner: &mut MultiplexedConnection) -> Result<(), Outage> {
        // A server that is not in a cluster answers with an error.
        let ask = redis::cmd("CLUSTER").arg("SLOTS").take();
        let slots = timeout(self.settings.timeout, inner.send_packed_command(&ask)).await;
        let slots = slots.map_err(|_| self.silence())?;
        let slots = slots.map_err(|error| Outage::new(&self.target, error))?;
        if let Some(fleet) = self.fleet.upgrade() {
            fleet.learn(&self.target, &slots);
        }
        Ok(())
    }

    /// Sends `calls` as one script run, and gives `deliver` the reply to each in turn.
    async fn round_trip(
        self: &Arc<Self>,
        mut link: Connection,
        calls: &[Call],
        mut deliver: impl FnMut(Reply),
    ) {
        let instructions = || calls.iter().map(Call::instructions);
        let run = Run::new(instructions());
        let sent = exchange::send(&mut link.inner, &run, calls[0].asking, &self.settings);
        let health = match timeout(self.settings.timeout, sent).await {
            Ok(result) => exchange::interpret(&self.target, &run, instructions(), result, deliver),
            Err(_) => {
                let outage = self.silence();
                calls.iter().for_each(|_| deliver(Err(outage.clone().into())));
                Health::Useless(outage)
            }
        };
        self.report(link.serial, health);
    }

    /// Sends a batch in as few runs as it can: one, or on a cluster one for each slot.
    async fn send_batch(
        self: &Arc<Self>,
        link: Connection,
        batch: Vec<(Call, oneshot::Sender<Reply>)>,
    ) {
        let clustered = self.fleet.upgrade().is_some_and(|fleet| fleet.is_cluster());
        let mut runs: Vec<(Vec<Call>, Vec<_>)> = Vec::new();
        let mut open = ahash::AHashMap::new();
        let room = if clustered { 1 } else { batch.len() };
        // A caller who has gone is not charged for a call that was never sent.
        for (call, sender) in batch.into_iter().filter(|(_, sender)| !sender.is_closed()) {
            let slot = clustered.then(|| Slot::for_key(&call.instructions[0].key));
            let index =
                if call.alone { runs.len() } else { *open.entry(slot).or_insert(runs.len()) };
            if index == runs.len() {
                runs.push((Vec::with_capacity(room), Vec::with_capacity(room)));
            }
            runs[index].0.push(call);
            runs[index].1.push(sender);
        }
        let trips = runs.into_iter().map(|(calls, senders)| {
            let (link, mut senders) = (link.clone(), senders.into_iter());
            let deliver = move |reply| drop(senders.next().map(|sender| sender.send(reply)));
            async move { self.round_trip(link, &calls, deliver).await }
        });
        trips.collect::<FuturesUnordered<_>>().collect().await
    }
}

impl NodeState {
    fn next_batch(&mut self) -> Vec<(Call, oneshot::Sender<Reply>)> {
        let mut instructions = 0;
        let fitting = self.queue.iter().take(BATCH).take_while(|(call, _)| {
            instructions += call.instructions.len();
            instructions <= MAX_INSTRUCTIONS
        });
        let count = fitting.count();
        self.queue.drain(..count).collect()
    }
}

impl Call {
    fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }
}

/// A task's hold on a node, which is given up if the task is dropped with its runtime.
struct Duty {
    node: Arc<Node>,
    undo: Option<fn(&mut NodeState)>,
}

impl Drop for Duty {
    fn drop(&mut self) {
        if let Some(undo) = self.undo {
            undo(&mut lock(&self.node.state));
        }
    }
}

impl Duty {
    /// Sends the queue in order, until it is empty and every reply is in.
    async fn pump(mut self) {
        let node = self.node.clone();
        let mut flights = FuturesUnordered::new();
        std::future::poll_fn(|context| {
            while let Poll::Ready(Some(())) = flights.poll_next_unpin(context) {}
            let mut state = lock(&node.state);
            let has_room = flights.len() < WINDOW;
            match &state.link {
                Link::Up(link) if has_room && !state.queue.is_empty() => {
                    let (link, batch) = (link.clone(), state.next_batch());
                    drop(state);
                    // Out of tokio's budget, a later batch could overtake this one.
                    flights.push(tokio::task::unconstrained(node.send_batch(link, batch)));
                    // Let the connection write this batch before the next is made. The server
                    // answers all that it reads together, which would leave one side idle.
                    let _ = flights.poll_next_unpin(context);
                    context.waker().wake_by_ref();
                }
                _ if flights.is_empty() => {
                    (state.pumping, state.direct, state.pump) = (false, false, None);
                    self.undo = None;
                    return Poll::Ready(());
                }
                _ => state.pump = has_room.then(|| context.waker().clone()),
            }
            Poll::Pending
        })
        .await;
    }

    /// Dials until the server answers, or is no longer one of a store's.
    /// Calls wait for a `first_try`, and for no other.
    async fn reconnect(mut self, first_try: bool) {
        let node = self.node.clone();
        let mut pause = if first_try { Duration::ZERO } else { FIRST_PAUSE };
        while node.fleet.upgrade().is_some_and(|fleet| fleet.has(&node.target)) {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            let mut dial = std::pin::pin!(node.dial());
            let result = match timeout(node.settings.timeout, &mut dial).await {
                Ok(result) => result,
                Err(_) => {
                    node.set_link(Link::Down(node.silence()));
                    dial.await
                }
            };
            match result {
                Ok(link) => {
                    self.undo = None;
                    return node.set_link(Link::Up(link));
                }
                Err(outage) => node.set_link(Link::Down(outage)),
            }
            pause = (2 * pause).clamp(FIRST_PAUSE, LAST_PAUSE);
        }
    }
}
