//! Tests of the inspector, with hellos and requests that are split at every place.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn is_good_host(host: &Host) -> bool {
    host.to_string() == "good.test"
}

/// Returns what reaches the server when `bytes` arrive in chunks of `size`, and whether the connection survives.
fn pass_in_chunks(bytes: &[u8], size: usize) -> (Vec<u8>, bool) {
    let mut inspector = Inspector::new(80, None, &is_good_host);
    let mut passed = Vec::new();
    for chunk in bytes.chunks(size) {
        match inspector.pass(chunk) {
            Ok(part) => passed.extend(part.iter()),
            Err(_) => return (passed, false),
        }
    }
    (passed, true)
}

fn with_length(width: usize, body: &[u8]) -> Vec<u8> {
    [&body.len().to_be_bytes()[8 - width..], body].concat()
}

fn hello(names: &[&str], record_size: usize) -> Vec<u8> {
    let extension = |name: &&str| {
        [vec![0, 0], with_length(2, &with_length(2, &[vec![0], with_length(2, name.as_bytes())].concat()))]
            .concat()
    };
    let extensions: Vec<u8> = names.iter().flat_map(extension).collect();
    let body = [
        vec![3; 34],
        with_length(1, &[]),
        with_length(2, &[0x13, 1]),
        with_length(1, &[0]),
        with_length(2, &extensions),
    ]
    .concat();
    let handshake = [vec![1], with_length(3, &body)].concat();
    handshake.chunks(record_size).flat_map(|part| [vec![0x16, 3, 1], with_length(2, part)].concat()).collect()
}

const GOOD: [&str; 5] = [
    "GET / HTTP/1.1\r\nHost: good.test\r\n\r\n",
    "GET http://GOOD.test:80/a%2fb HTTP/1.1\r\nhost: good.test:80\r\n\r\n",
    "POST / HTTP/1.1\r\nHost: good.test\r\nContent-Length: 9\r\n\r\nHost: x\r\n",
    "POST / HTTP/1.1\r\nHost: good.test\r\nTransfer-Encoding: chunked\r\n\r\n2;a\r\n\r\n\r\n0\r\nA: b\r\n\r\n",
    "\r\nGET / HTTP/1.0\r\n\r\n",
];
const BAD: [&str; 14] = [
    "GET http://evil.test/\r\n",
    "\nGET /\nHost: evil.test\n\n",
    "METHODMETHODMETHODMETHODMETHODMETHOD / HTTP/1.1\r\nHost: evil.test\r\n\r\n",
    "\0GET / HTTP/1.1\r\nHost: evil.test\r\n\r\n",
    "GET / HTTP/1.1\r\nHost: evil.test\r\n\r\n",
    "\r\n get / http/1.1\nHost: evil.test\n\n",
    "GET / HTTP/1.1\r\nHost: good.test\r\nHost: evil.test\r\n\r\n",
    "GET / HTTP/1.1\r\nHost: good.test\r\n evil.test\r\n\r\n",
    "GET / HTTP/1.1\r\nHost: good.test:80@evil.test\r\n\r\n",
    "GET http://evil.test/ HTTP/1.1\r\nHost: good.test\r\n\r\n",
    "CONNECT evil.test:443 HTTP/1.1\r\n\r\n",
    "POST / HTTP/1.1\r\nContent-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "POST / HTTP/1.1\r\nContent-Length: +0\r\n\r\n",
    "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
];

#[test]
fn other_protocols_are_not_held_up() {
    for opening in
        [&b"hello"[..], b"SSH-2.0-OpenSSH\r\n", b"PING\r\n", b"GET key\r\n", b"\0\0\0\x08\x04\xd2\x16\x2f"]
    {
        assert_eq!(pass_in_chunks(opening, 1), (opening.to_vec(), true));
    }
}

#[test]
fn a_declined_upgrade_leaves_the_next_request_checked() {
    for switched in [false, true] {
        let mut inspector = Inspector::new(80, None, &is_good_host);
        let first = "GET / HTTP/1.1\r\nHost: good.test\r\nUpgrade: websocket\r\n\r\n";
        assert_eq!(inspector.pass(format!("{first}{}", BAD[0]).as_bytes()).unwrap(), first.as_bytes());
        assert!(inspector.awaits_upgrade());
        inspector.finish_upgrade(switched);
        assert_eq!(inspector.pass(&[]).is_ok(), switched);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn a_hello_is_judged_however_it_is_split(record in 1..100_usize, size in 1..100_usize) {
        for names in [&["good.test"][..], &[]] {
            prop_assert_eq!(pass_in_chunks(&hello(names, record), size), (hello(names, record), true));
        }
        for names in [&["evil.test"][..], &["good.test", "evil.test"], &["good.test\0.evil.test"]] {
            prop_assert_eq!(pass_in_chunks(&hello(names, record), size), (Vec::new(), false));
        }
    }

    #[test]
    fn every_request_is_judged_however_it_is_split(
        good in prop::collection::vec(prop::sample::select(&GOOD[..]), 0..4),
        bad in prop::sample::select(&BAD[..]),
        size in 1..200_usize,
    ) {
        let good = good.concat();
        prop_assert_eq!(pass_in_chunks(good.as_bytes(), size), (good.clone().into_bytes(), true));
        let (passed, survived) = pass_in_chunks(format!("{good}{bad}").as_bytes(), size);
        let beyond = passed.get(good.len()..).unwrap_or_default();
        prop_assert!(!survived && !beyond.trim_ascii_start().contains(&b'\n'));
    }

    #[test]
    fn nothing_is_invented(at in 0..70_usize, byte in any::<u8>(), size in 1..100_usize) {
        for mut bytes in [hello(&["good.test"], 100), GOOD[3].into()] {
            bytes[at] = byte;
            prop_assert!(bytes.starts_with(&pass_in_chunks(&bytes, size).0));
        }
    }
}
