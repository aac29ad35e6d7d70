//! Whose word is taken for the client's address.

use http::HeaderValue;
use tokenwell::http::{RateLimitLayer, Rule};

use crate::support::*;

pub(crate) const PROXY: &str = "10.0.0.1";

pub(crate) fn behind_proxies(header: &str) -> RateLimitLayer {
    let layer = frozen("unlimited").trust_proxies(["10.0.0.0/8", "fd00::/8"]).unwrap();
    layer.forwarding_header(header.parse().unwrap())
}

pub(crate) fn forwarded(
    peer: &str,
    header: &str,
    lines: &[impl AsRef<[u8]>],
) -> http::request::Builder {
    lines.iter().fold(from(peer), |request, line| {
        request.header(header, HeaderValue::from_bytes(line.as_ref()).unwrap())
    })
}

#[track_caller]
fn assert_clients(header: &str, cases: &[(&str, &str)]) {
    let layer = behind_proxies(header);
    for (line, client) in cases {
        let found = client_of(&layer, forwarded(PROXY, header, &[line]));
        assert_eq!(found.to_string(), *client, "{header}: {line}");
    }
}

#[test]
fn the_walk_starts_at_the_right_of_the_last_line() {
    let layer = frozen("1/min").trust_proxies(["10.0.0.0/8"]).unwrap();
    let (layer, keys) = watched(layer, |decision| decision.key().unwrap().to_string());
    for peer in [PROXY, "203.0.113.5"] {
        send(&layer, forwarded(peer, "x-forwarded-for", &["198.51.100.9", "192.0.2.1, 10.0.0.2"]));
    }
    assert_eq!(*keys.lock().unwrap(), ["default:ip:192.0.2.1", "default:ip:203.0.113.5"]);
}

#[test]
fn every_form_of_x_forwarded_for() {
    assert_clients(
        "x-forwarded-for",
        &[
            ("192.0.2.1", "192.0.2.1"),
            ("192.0.2.1:5000", "192.0.2.1"),
            ("2001:db8::1", "2001:db8::1"),
            ("2001:DB8:0:0:0:0:0:1", "2001:db8::1"),
            ("[2001:db8::1]", "2001:db8::1"),
            ("[2001:db8::1]:443", "2001:db8::1"),
            ("2001:db8::1:50000", "2001:db8::1"),
            ("2001:db8:1:2:3:4:5:6:443", "2001:db8:1:2:3:4:5:6"),
            ("fe80::1%eth0", "fe80::1"),
            ("[fe80::1%eth0]:443", "fe80::1"),
            ("::ffff:192.0.2.1", "192.0.2.1"),
            ("[::ffff:192.0.2.1]:80", "192.0.2.1"),
            ("198.51.100.9,192.0.2.1,10.0.0.2", "192.0.2.1"),
            ("198.51.100.9 ,\t192.0.2.1 , [fd00::2]:80, ::ffff:10.0.0.3", "192.0.2.1"),
            ("10.0.0.3, 10.0.0.2", "10.0.0.3"),
        ],
    );
}

#[test]
fn every_form_of_forwarded() {
    assert_clients(
        "forwarded",
        &[
            ("for=192.0.2.1", "192.0.2.1"),
            ("For=\"192.0.2.1:5000\"", "192.0.2.1"),
            ("for=192.0.2.1:5000", "192.0.2.1"),
            ("for=\"192.0.2.1:_port\"", "192.0.2.1"),
            ("for=\"[2001:db8::1]\"", "2001:db8::1"),
            ("for=\"[2001:db8::1]:443\"", "2001:db8::1"),
            ("for=2001:db8::1", "2001:db8::1"),
            ("by=203.0.113.43; for=192.0.2.1; proto=https", "192.0.2.1"),
            ("for=198.51.100.9,for=192.0.2.1;by=10.0.0.2, for=10.0.0.2", "192.0.2.1"),
            (r#"for=192.0.2.1;host="a, for=198.51.100.9;b=\"c\\""#, "192.0.2.1"),
            (r#"for=198.51.100.9;x=", for=192.0.2.1"#, "192.0.2.1"),
            (r#"for=198.51.100.9;x="\, for="192.0.2.1""#, "192.0.2.1"),
        ],
    );
}

#[test]
fn an_entry_without_an_address_ends_the_walk_at_its_proxy() {
    let plain = ["unknown", "unix:", "", "192.0.2", "192.0.2.1:", "192.0.2.1:65536", "192.0.2.1%1"];
    let elements = [
        "for=unknown",
        "for=_hidden",
        "proto=https",
        "192.0.2.1",
        "xfor=192.0.2.1",
        "for=192.0.2.1;host=\"a\";for=192.0.2.2;b=\"\"",
        "host=a\";for=192.0.2.1",
    ];
    for (header, prefix, entries) in
        [("x-forwarded-for", "", plain), ("forwarded", "for=", elements)]
    {
        for entry in entries {
            let line = format!("{prefix}198.51.100.9, {entry}");
            let relayed = format!("{line}, {prefix}10.0.0.2");
            assert_clients(header, &[(&line, PROXY), (&relayed, "10.0.0.2")]);
        }
    }
}

#[test]
fn a_quote_that_a_proxy_failed_to_escape_cannot_hide_its_entry() {
    let smuggled = r#"proto=https;for=192.0.2.1;host=a";for=198.51.100.9"#;
    assert_clients("forwarded", &[(smuggled, PROXY)]);
}

#[test]
fn only_the_configured_header_counts_and_only_from_a_listed_proxy() {
    let names = ["x-forwarded-for", "forwarded", "x-real-ip", "cf-connecting-ip"];
    let values = ["192.0.2.0", "for=192.0.2.1", "192.0.2.2", "192.0.2.3"];
    let all = |peer| {
        let headers = names.into_iter().zip(values);
        headers.fold(from(peer), |request, (name, value)| request.header(name, value))
    };
    for (index, name) in names.into_iter().enumerate() {
        let layer = behind_proxies(name);
        assert_eq!(client_of(&layer, all(PROXY)).to_string(), format!("192.0.2.{index}"));
        assert_eq!(client_of(&layer, all("11.0.0.1")).to_string(), "11.0.0.1");
        assert_eq!(client_of(&layer, from(PROXY)).to_string(), PROXY);
    }
    for peer in [PROXY, "127.0.0.1"] {
        assert_eq!(client_of(&frozen("unlimited"), all(peer)).to_string(), peer);
    }
}

#[test]
fn a_proxy_is_known_whether_or_not_either_side_is_mapped() {
    for listed in ["10.0.0.1", " 10.0.0.0/8 ", "10.0.0.9/24", "::ffff:10.0.0.1", "::ffff:a00:0/104"]
    {
        let layer = frozen("unlimited").trust_proxies([listed]).unwrap();
        for (peer, client) in
            [(PROXY, "192.0.2.1"), ("::ffff:10.0.0.1", "192.0.2.1"), ("11.0.0.1", "11.0.0.1")]
        {
            let request = forwarded(peer, "x-forwarded-for", &["192.0.2.1"]);
            assert_eq!(client_of(&layer, request).to_string(), client, "{listed}");
        }
    }
}

#[test]
fn a_bad_proxy_is_an_error_that_names_it() {
    let malformed = ["", "lb.internal", "10.0.0.0/33", "10.0.0.1:80", "10.0.0.1,10.0.0.2"];
    let everyone = ["0.0.0.0/0", "::/0", "::ffff:0:0/96"];
    for (proxies, cause) in [(&malformed[..], "not an address"), (&everyone, "every client")] {
        for proxy in proxies {
            let error = frozen("1/min").trust_proxies([PROXY, proxy]).unwrap_err().to_string();
            assert!(error.contains(&format!("{proxy:?}")) && error.contains(cause), "{error}");
        }
    }
}

#[test]
fn closures_and_inner_layers_get_the_resolved_address() {
    let key = |decision: tokenwell::http::Decision<'_>| decision.key().unwrap().to_string();
    let outer = behind_proxies("x-forwarded-for");
    let outer = outer.rule(|_, client| Rule::new().key(format!("{client:?}")));
    let ((outer, outer_keys), (inner, inner_keys)) =
        (watched(outer, key), watched(frozen("1/s"), key));
    send(&(outer, inner), forwarded(PROXY, "x-forwarded-for", &["192.0.2.1"]));
    assert_eq!(*outer_keys.lock().unwrap(), ["default:text:Some(192.0.2.1)"]);
    assert_eq!(*inner_keys.lock().unwrap(), ["default:ip:192.0.2.1"]);
}

#[test]
fn a_second_layer_with_proxies_walks_from_the_peer_again() {
    let layers = (behind_proxies("x-forwarded-for"), behind_proxies("x-real-ip"));
    let request =
        from(PROXY).header("x-forwarded-for", "192.0.2.1").header("x-real-ip", "192.0.2.2");
    assert_eq!(send(&layers, request).body, "192.0.2.2");
}
