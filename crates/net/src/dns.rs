//! The little of DNS that the gateway speaks: one question in, and at most one address out.

use std::net::Ipv4Addr;

use gabion_base::text;
use gabion_policy::HostName;

const HEADER: usize = 12;
const TYPE_A: u16 = 1;
const TIME_TO_LIVE: u32 = 600;
const MAX_NAME: usize = 255;

pub struct Question<'a> {
    /// The header and the question, which the reply repeats.
    packet: &'a [u8],
    labels: Vec<&'a [u8]>,
    kind: u16,
}

pub enum Reply {
    Address(Ipv4Addr),
    /// The name exists, with no record of that type.
    Nothing,
    NoSuchName,
}

impl<'a> Question<'a> {
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        // A standard query with one question.
        let ([_, _, 0..=7, _, 0, 1, ..], mut rest) = packet.split_first_chunk::<HEADER>()? else {
            return None;
        };
        let mut labels = Vec::new();
        // A first question has nothing to point back to, so a compressed name is malformed.
        while let (length @ 1..=63, after) = rest.split_first()? {
            let (label, after) = after.split_at_checked(usize::from(*length))?;
            labels.push(label);
            rest = after;
        }
        let ([0, high, low, _, _], after) = rest.split_first_chunk()? else { return None };
        let packet = &packet[..packet.len() - after.len()];
        (packet.len() <= HEADER + MAX_NAME + 4).then_some(Self {
            packet,
            labels,
            kind: u16::from_be_bytes([*high, *low]),
        })
    }

    /// The name as it was asked, for the log.
    pub fn written(&self) -> String {
        text::lossy(&self.labels.join(&b'.'))
    }

    pub fn name(&self) -> Option<HostName> {
        let has_inner_dot = self.labels.iter().any(|label| label.contains(&b'.'));
        HostName::parse(&self.written()).ok().filter(|_| !has_inner_dot)
    }

    pub fn wants_address(&self) -> bool {
        self.kind == TYPE_A
    }

    pub fn type_name(&self) -> String {
        let known = [
            (1, "A"),
            (5, "CNAME"),
            (12, "PTR"),
            (15, "MX"),
            (16, "TXT"),
            (28, "AAAA"),
            (33, "SRV"),
            (65, "HTTPS"),
        ];
        known
            .iter()
            .find(|(kind, _)| *kind == self.kind)
            .map_or_else(|| format!("TYPE{}", self.kind), |(_, name)| (*name).into())
    }

    pub fn reply(&self, reply: &Reply) -> Vec<u8> {
        let code = if matches!(reply, Reply::NoSuchName) { 3 } else { 0 };
        let answers = u8::from(matches!(reply, Reply::Address(_)));
        let mut packet = self.packet.to_vec();
        // An authoritative response from a server that offers recursion.
        packet[2..HEADER].copy_from_slice(&[
            0x84 | self.packet[2] & 1,
            0x80 | code,
            0,
            1,
            0,
            answers,
            0,
            0,
            0,
            0,
        ]);
        if let Reply::Address(address) = reply {
            // A pointer to the question's name, type A, class IN.
            packet.extend([0xc0, HEADER as u8, 0, 1, 0, 1]);
            packet.extend(TIME_TO_LIVE.to_be_bytes());
            packet.extend([0, 4]);
            packet.extend(address.octets());
        }
        packet
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn asking(name: &[u8]) -> Vec<u8> {
        [&[7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], name, &[0, 0, 1, 0, 1]].concat()
    }

    #[test]
    fn a_dot_or_a_zero_inside_a_label_is_not_a_name() {
        let name =
            |labels: &[u8]| Question::parse(&asking(labels)).unwrap().name().map(|name| name.to_string());
        assert_eq!(name(b"\x01A\x04test").as_deref(), Some("a.test"));
        assert_eq!(name(b"\x06a.test"), None);
        assert_eq!(name(b"\x02a\0\x04test"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn a_reply_is_never_much_larger_than_its_question(name in prop::collection::vec(0..4_u8, 0..20), cut in 0..60_usize) {
            let packet = asking(&name);
            if let Some(question) = Question::parse(&packet[..cut.min(packet.len())]) {
                prop_assert!(question.reply(&Reply::Address(Ipv4Addr::LOCALHOST)).len() <= packet.len() + 16);
            }
        }
    }
}
