//! A bucket's key in Redis: `PREFIX:NAME:{:KEY}`.
//!
//! A cluster hashes the text from the first `{` to the next `}`, so all limits of one key are in
//! one slot. The colon keeps that text from being empty, which would hash the whole key.

use super::error::{Error, MAX_KEY_BYTES};

const TAG: &str = "{:";

/// What a limiter's keys start with, and the user's key. Local refusals need no more than this.
pub(super) type KeyParts<'a> = [&'a str; 2];

pub(super) fn start(prefix: &str, name: &str) -> String {
    format!("{prefix}:{name}:{TAG}")
}

pub(super) fn parts<'a>(start: &'a str, key: &'a str) -> Result<KeyParts<'a>, Error> {
    match key.len() {
        0..=MAX_KEY_BYTES => Ok([start, key]),
        bytes => Err(Error::KeyTooLong { bytes }),
    }
}

pub(super) fn join([start, key]: KeyParts<'_>) -> String {
    [start, key, "}"].concat()
}

/// Undoes [`join`]. No prefix or name has a brace.
pub(super) fn split(joined: &str) -> KeyParts<'_> {
    let start = joined.find('{').map_or(0, |brace| brace + TAG.len());
    [&joined[..start], &joined[start..joined.len() - 1]]
}
