//! The addresses in a forwarding header.
//!
//! Everything is read from the right, lazily and as bytes. Proxies append, so whatever a client
//! wrote lies further left, and no open quote, stray byte or length there affects their entries.

use std::iter;
use std::net::IpAddr;

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};

/// Each entry of the header `name`, nearest hop first. `None` is an entry that names no address.
pub(super) fn from_the_right<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = Option<IpAddr>> + use<'a> {
    let has_parameters = name == FORWARDED;
    (headers.get_all(name).into_iter().rev())
        .flat_map(|line| rsplit_unquoted(line.as_bytes(), b','))
        .map(move |entry| address(if has_parameters { for_parameter(entry)? } else { entry }))
}

/// The trimmed pieces between each `separator` that is outside quotes, last first.
fn rsplit_unquoted(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    iter::from_fn(move || {
        let (text, mut quoted) = (rest?, false);
        let cut = (0..text.len()).rev().find(|&at| {
            // Within quotes, the opening one follows `=` and any other follows a backslash.
            quoted ^= text[at] == b'"' && !(quoted && text[..at].ends_with(b"\\"));
            text[at] == separator && !quoted
        });
        rest = cut.map(|at| &text[..at]);
        // A quote that never opened has swallowed the entries to its left, so believe none of it.
        Some(if quoted { &[] } else { text[cut.map_or(0, |at| at + 1)..].trim_ascii() })
    })
}

/// The value of `for` in an element of `Forwarded` (RFC 7239). A second one can only have been
/// smuggled in through another parameter, so then neither counts.
fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    let mut values = rsplit_unquoted(element, b';').filter_map(|pair| {
        let (name, value) = pair.split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    values.next().filter(|_| values.next().is_none())
}

/// An address, unmapped, with or without quotes, brackets, a zone and a port.
fn address(node: &[u8]) -> Option<IpAddr> {
    let node = unwrap(str::from_utf8(node).ok()?, '"', '"');
    let host = |text: &str| {
        let text = unwrap(text, '[', ']');
        text.parse().ok().or_else(|| text.split_once('%')?.0.parse().ok().map(IpAddr::V6))
    };
    let address = host(node).or_else(|| {
        let (text, port) = node.rsplit_once(':')?;
        // RFC 7239 hides a port as `_name`.
        host(text).filter(|_| port.starts_with('_') || port.parse::<u16>().is_ok())
    })?;
    Some(address.to_canonical())
}

fn unwrap(text: &str, open: char, close: char) -> &str {
    text.strip_prefix(open).and_then(|text| text.strip_suffix(close)).unwrap_or(text)
}
