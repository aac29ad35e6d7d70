//! The header walk on generated and mutated input. Set `TOKENWELL_LONG` for a long run.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;

use crate::forwarding::{PROXY, behind_proxies, forwarded};
use crate::support::client_of;

const HEADERS: [&str; 2] = ["x-forwarded-for", "forwarded"];

/// Calls `case` with each seed, for each of the two syntaxes.
fn for_each_seed(case: impl Fn(u64, &str, &dyn Fn(&[Vec<u8>]) -> IpAddr)) {
    let seeds = if std::env::var_os("TOKENWELL_LONG").is_some() { 1_000_000 } else { 5_000 };
    for header in HEADERS {
        let layer = behind_proxies(header);
        let resolve = |lines: &[Vec<u8>]| client_of(&layer, forwarded(PROXY, header, lines));
        (0..seeds).for_each(|seed| case(seed, header, &resolve));
    }
}

fn address(rng: &mut Rng, trusted: bool) -> IpAddr {
    let first = |listed| if trusted { listed } else { listed - 1 };
    if rng.bool() {
        return Ipv4Addr::new(first(10), rng.u8(..), rng.u8(..), rng.u8(..)).into();
    }
    let mut groups = [(); 8].map(|()| if rng.bool() { 0 } else { rng.u16(..) });
    groups[0] = u16::from(first(0xfd)) << 8;
    Ipv6Addr::from(groups).into()
}

/// `address` in one of the ways that a proxy writes it.
fn entry(rng: &mut Rng, header: &str, address: IpAddr) -> Vec<u8> {
    let (address, port) = match address {
        IpAddr::V4(v4) if rng.u8(..4) == 0 => (v4.to_ipv6_mapped().into(), rng.u16(..)),
        _ => (address, rng.u16(..)),
    };
    let node = match (address, rng.u8(..3)) {
        (IpAddr::V4(_), 0) => format!("{address}:{port}"),
        (IpAddr::V6(_), 0) => format!("[{address}]:{port}"),
        (IpAddr::V6(_), 1) => format!("[{address}]"),
        _ => address.to_string(),
    };
    if header != "forwarded" {
        return node.into();
    }
    let quote = if node.contains(':') || rng.bool() { "\"" } else { "" };
    let mut pairs = vec![format!("{}={quote}{node}{quote}", rng.choice(["for", "For"]).unwrap())];
    // The client chooses the host, and the proxy quotes it.
    let host: String = (0..rng.u8(..6)).map(|_| *rng.choice(PIECES).unwrap()).collect();
    let host = format!("host=\"{}\"", host.replace('\\', "\\\\").replace('"', "\\\""));
    pairs.extend([host, "proto=https".into(), "by=_lb".into()].into_iter().filter(|_| rng.bool()));
    rng.shuffle(&mut pairs);
    pairs.join(rng.choice([";", "; "]).unwrap()).into()
}

const PIECES: &[&str] = &[
    ",",
    ";",
    "\"",
    "\\",
    "=",
    "for=",
    ":",
    "::",
    ".",
    "[",
    "]",
    "%",
    "_",
    " ",
    "\t",
    "0",
    "ffff",
    "99999",
    "unknown",
    "é",
    "10.0.0.7",
    "198.51.100.9",
    ",for=198.51.100.9;",
    "fd00::1",
];

/// Adds an entry as a proxy does: after a comma, or on a new line.
fn append(rng: &mut Rng, lines: &mut Vec<Vec<u8>>, entry: Vec<u8>) {
    match lines.last_mut().filter(|_| rng.u8(..3) > 0) {
        Some(line) => line.extend(rng.choice([",", ", ", " ,\t"]).unwrap().bytes().chain(entry)),
        None => lines.push(entry),
    }
}

/// Appends what proxies write for a new client and up to three trusted hops, and returns the client.
fn relay(rng: &mut Rng, header: &str, lines: &mut Vec<Vec<u8>>) -> IpAddr {
    let hops: Vec<_> = (0..rng.u8(1..=4)).map(|hop| address(rng, hop > 0)).collect();
    for &hop in &hops {
        let entry = entry(rng, header, hop);
        append(rng, lines, entry);
    }
    hops[0]
}

fn mutate(rng: &mut Rng, lines: &mut [Vec<u8>]) {
    for _ in 0..rng.u8(1..6) {
        let line = &mut lines[rng.usize(..lines.len())];
        let start = rng.usize(..=line.len());
        let end = if rng.bool() { start } else { rng.usize(start..=line.len().min(start + 12)) };
        let replacement = match rng.u8(..4) {
            0 => vec![],
            1 => vec![
                rng.choice((b' '..=0xff).filter(|&byte| byte != 0x7f).collect::<Vec<_>>()).unwrap(),
            ],
            2 => line[rng.usize(..=start)..start].to_vec(),
            _ => rng.choice(PIECES).unwrap().as_bytes().to_vec(),
        };
        line.splice(start..end, replacement);
    }
}

fn show(lines: &[Vec<u8>]) -> Vec<String> {
    lines.iter().map(|line| line.escape_ascii().to_string()).collect()
}

#[test]
fn the_client_is_the_nearest_untrusted_hop() {
    for_each_seed(|seed, header, resolve| {
        let (rng, mut lines) = (&mut Rng::with_seed(seed), vec![]);
        for _ in 0..3 {
            let client = relay(rng, header, &mut lines);
            assert_eq!(resolve(&lines), client, "seed {seed}: {:?}", show(&lines));
        }
    });
}

#[test]
fn nothing_that_a_client_writes_changes_its_address() {
    for_each_seed(|seed, header, resolve| {
        let (rng, mut lines) = (&mut Rng::with_seed(seed), vec![]);
        relay(rng, header, &mut lines);
        mutate(rng, &mut lines);
        let client = relay(rng, header, &mut lines);
        assert_eq!(resolve(&lines), client, "seed {seed}: {:?}", show(&lines));
    });
}

/// Here the damage is in what the proxies wrote, so the parser has to read it.
#[test]
fn a_damaged_header_gives_an_address_that_it_holds_or_the_peer() {
    for_each_seed(|seed, header, resolve| {
        let (rng, mut lines) = (&mut Rng::with_seed(seed), vec![]);
        relay(rng, header, &mut lines);
        mutate(rng, &mut lines);
        let client = resolve(&lines);
        let text = String::from_utf8_lossy(&lines.join(&b',')).into_owned();
        let mut written = (text.split(|c: char| !c.is_ascii_hexdigit() && !".:".contains(c)))
            .flat_map(|word| [word, word.rsplit_once(':').map_or(word, |(host, _)| host)])
            .chain([PROXY])
            .filter_map(|word| word.parse::<IpAddr>().ok());
        let held = written.any(|address| address.to_canonical() == client);
        assert!(held, "seed {seed}: {client} from {:?}", show(&lines));
    });
}

#[test]
fn huge_headers_resolve() {
    for (header, prefix) in HEADERS.into_iter().zip(["", "for="]) {
        let resolve = |line| client_of(&behind_proxies(header), forwarded(PROXY, header, &[line]));
        let chain = format!(", {prefix}10.0.0.2").repeat(50_000);
        assert_eq!(resolve(format!("{prefix}192.0.2.1{chain}")).to_string(), "192.0.2.1");
        for filler in ["\"", "\\\"", ";", ":", "for=;", "[", "%"] {
            assert_eq!(resolve(filler.repeat(200_000)).to_string(), PROXY);
        }
    }
}
