//! One round trip: a script run, and what its reply or its failure means for each call.

use redis::aio::MultiplexedConnection;
use redis::{ErrorKind, RedisResult, ServerErrorKind, Value};

use super::dial::Target;
use super::error::{Error, Outage};
use super::script::{Instruction, Report, Run};
use super::settings::ClientSettings;

/// An answer for each instruction of a call.
pub(super) type Reply = Result<Vec<Report>, Fault>;

/// Why a call has no answer. After any but `Final` nothing has run, so it may be sent again.
#[derive(Clone)]
pub(super) enum Fault {
    Final(Error),
    /// Another server of the cluster has the slot for good.
    Moved(Box<Target>),
    /// Another server has this key, while its slot migrates.
    Ask(Box<Target>),
    /// The keys of the run are on two servers, while their slot migrates.
    Scattered,
    /// The server turned down the run for its keys, which may have been other calls' keys.
    BadCompany(Outage),
}

impl From<Outage> for Fault {
    fn from(outage: Outage) -> Self {
        Self::Final(Error::Outage(outage))
    }
}

/// What a round trip showed about its connection.
pub(super) enum Health {
    Sound,
    Closed,
    /// Open but of no use: silent, or to a server that is no longer the primary.
    Useless(Outage),
}

/// Runs the script once. `asking` follows a [`Fault::Ask`].
pub(super) async fn send(
    connection: &mut MultiplexedConnection,
    run: &Run<'_>,
    asking: bool,
    settings: &ClientSettings,
) -> RedisResult<Value> {
    if asking {
        let mut pipeline = redis::pipe();
        pipeline.cmd("ASKING").add_command(run.command(true, settings));
        let mut replies = connection.send_packed_commands(&pipeline, 1, 1).await?;
        return replies.pop().unwrap_or(Value::Nil).extract_error();
    }
    match connection.send_packed_command(&run.command(false, settings)).await? {
        // The server lost its script cache, and ran nothing.
        Value::ServerError(error) if error.kind() == Some(ServerErrorKind::NoScript) => {
            connection.send_packed_command(&run.command(true, settings)).await?.extract_error()
        }
        error @ Value::ServerError(_) => error.extract_error(),
        reply => Ok(reply),
    }
}

/// Gives `deliver` the reply to each of the run's `calls` in turn.
pub(super) fn interpret<'a>(
    server: &Target,
    run: &Run<'_>,
    calls: impl Iterator<Item = &'a [Instruction]>,
    result: RedisResult<Value>,
    mut deliver: impl FnMut(Reply),
) -> Health {
    let mut health = Health::Sound;
    let mut outage = |cause: &str| {
        let outage = Outage::new(server, cause);
        // Redis 6.2 wraps this in a generic error.
        if cause.contains("READONLY") || cause.starts_with("ReadOnly") {
            health = Health::Useless(outage.clone());
        }
        outage
    };
    let fault = match result.as_ref().map(|reply| run.answers(reply)) {
        Ok(Some(mut answers)) => {
            for call in calls {
                let mut reply = Ok(Vec::with_capacity(call.len()));
                for (instruction, answer) in call.iter().zip(&mut answers) {
                    match (answer, &mut reply) {
                        (Ok(answer), Ok(answers)) => answers.push(answer),
                        (Ok(_), Err(_)) => {}
                        (Err(text), _) => {
                            reply = Err(Fault::Final(match text.strip_prefix("DATA ") {
                                Some(found) => Error::BadData {
                                    key: instruction.key.clone(),
                                    found: found.into(),
                                },
                                None => Error::Outage(outage(text)),
                            }));
                        }
                    }
                }
                deliver(reply);
            }
            return health;
        }
        Ok(None) => outage("the reply is not the script's").into(),
        Err(error) => {
            let outage = outage(&error.to_string());
            let elsewhere = error.redirect_node().and_then(|(address, _)| {
                let (host, port) = address.rsplit_once(':')?;
                Some(Box::new(server.at(host, port.parse().ok()?)))
            });
            match (error.kind(), elsewhere) {
                (ErrorKind::Server(ServerErrorKind::Moved), Some(target)) => Fault::Moved(target),
                (ErrorKind::Server(ServerErrorKind::Ask), Some(target)) => Fault::Ask(target),
                (ErrorKind::Server(ServerErrorKind::TryAgain), _) => Fault::Scattered,
                (ErrorKind::Server(ServerErrorKind::CrossSlot | ServerErrorKind::NoPerm), _) => {
                    Fault::BadCompany(outage)
                }
                _ => {
                    if error.is_io_error() || error.is_unrecoverable_error() {
                        health = Health::Closed;
                    }
                    outage.into()
                }
            }
        }
    };
    calls.for_each(|_| deliver(Err(fault.clone())));
    health
}
