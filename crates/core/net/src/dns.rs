//! The small part of DNS that the gateway speaks: one question in, and at most one address out.
//!
//! RFC 1035, section 4.1, has the format of the messages.

use std::net::{Ipv4Addr, Ipv6Addr};

use gabion_base::text;
use gabion_policy::HostName;

const HEADER_LENGTH: usize = 12;
const MAX_NAME_LENGTH: usize = 255;
/// The type and the class, which follow the name in a question.
const QUESTION_TAIL_LENGTH: usize = 4;
const TYPE_A: u16 = 1;
const TYPE_AAAA: u16 = 28;
const TIME_TO_LIVE_SECONDS: u32 = 600;

// These flags are in the third byte of the header.
const RESPONSE: u8 = 0x80;
const AUTHORITATIVE: u8 = 0x04;
const RECURSION_DESIRED: u8 = 0x01;
// This flag and the response codes are in the fourth.
const RECURSION_AVAILABLE: u8 = 0x80;
const NO_ERROR: u8 = 0;
const NAME_ERROR: u8 = 3;

/// A query from the sandbox.
pub struct Question<'a> {
    /// The header and the question, which the reply repeats.
    packet: &'a [u8],
    labels: Vec<&'a [u8]>,
    record_type: u16,
}

/// What the gateway answers to a [`Question`].
pub enum Reply {
    Address(Ipv4Addr),
    Ipv6Address(Ipv6Addr),
    /// The name exists, but has no record of the type that was asked for.
    NoData,
    NoSuchName,
}

impl<'a> Question<'a> {
    /// Returns `None` unless the packet is a standard query with exactly one question.
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        let (header, mut rest) = packet.split_first_chunk::<HEADER_LENGTH>()?;
        // The top five bits are the flag of a response and the opcode.
        let is_standard_query = header[2] >> 3 == 0;
        let question_count = u16::from_be_bytes([header[4], header[5]]);
        if !is_standard_query || question_count != 1 {
            return None;
        }

        let mut labels = Vec::new();
        while let (length @ 1..=63, after_length) = rest.split_first()? {
            let (label, after_label) = after_length.split_at_checked(usize::from(*length))?;
            labels.push(label);
            rest = after_label;
        }
        // The name has to end in a zero. A first question has nothing to point back to, so a compressed name is
        // malformed.
        let ([0, type_high, type_low, _, _], after_question) = rest.split_first_chunk()? else { return None };

        let packet = &packet[..packet.len() - after_question.len()];
        if packet.len() > HEADER_LENGTH + MAX_NAME_LENGTH + QUESTION_TAIL_LENGTH {
            return None;
        }
        Some(Self { packet, labels, record_type: u16::from_be_bytes([*type_high, *type_low]) })
    }

    /// Returns the name as it was asked, valid or not, for the log.
    pub fn written(&self) -> String {
        text::lossy(&self.labels.join(&b'.'))
    }

    /// Returns the name, if it is a valid host name.
    pub fn name(&self) -> Option<HostName> {
        // A dot inside a label would read as two labels.
        if self.labels.iter().any(|label| label.contains(&b'.')) {
            return None;
        }
        HostName::parse(&self.written()).ok()
    }

    /// Whether the question is for an IPv4 address.
    pub fn wants_address(&self) -> bool {
        self.record_type == TYPE_A
    }

    pub fn wants_ipv6_address(&self) -> bool {
        self.record_type == TYPE_AAAA
    }

    /// Returns the type of record that is asked for, as the log shows it.
    pub fn type_name(&self) -> String {
        let name = match self.record_type {
            TYPE_A => "A",
            5 => "CNAME",
            12 => "PTR",
            15 => "MX",
            16 => "TXT",
            TYPE_AAAA => "AAAA",
            33 => "SRV",
            65 => "HTTPS",
            other => return format!("TYPE{other}"),
        };
        name.to_owned()
    }

    /// Returns the packet that answers the question.
    pub fn reply(&self, reply: &Reply) -> Vec<u8> {
        let code = if matches!(reply, Reply::NoSuchName) { NAME_ERROR } else { NO_ERROR };
        let answer = match reply {
            Reply::Address(address) => Some((TYPE_A, address.octets().to_vec())),
            Reply::Ipv6Address(address) => Some((TYPE_AAAA, address.octets().to_vec())),
            Reply::NoData | Reply::NoSuchName => None,
        };
        let answer_count = u8::from(answer.is_some());
        let mut packet = self.packet.to_vec();
        packet[2] = RESPONSE | AUTHORITATIVE | (packet[2] & RECURSION_DESIRED);
        packet[3] = RECURSION_AVAILABLE | code;
        // These count the questions, the answers, the authority records and the additional records.
        packet[4..HEADER_LENGTH].copy_from_slice(&[0, 1, 0, answer_count, 0, 0, 0, 0]);
        if let Some((record_type, data)) = answer {
            // The answer starts with a pointer to the question's name, the type and the class IN.
            packet.extend([0xc0, HEADER_LENGTH as u8]);
            packet.extend(record_type.to_be_bytes());
            packet.extend([0, 1]);
            packet.extend(TIME_TO_LIVE_SECONDS.to_be_bytes());
            // Its data follows the data's length.
            packet.extend([0, data.len() as u8]);
            packet.extend(data);
        }
        packet
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn query_for(name: &[u8]) -> Vec<u8> {
        [&[7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], name, &[0, 0, 1, 0, 1]].concat()
    }

    #[test]
    fn a_dot_or_a_zero_inside_a_label_is_not_a_name() {
        let name =
            |labels: &[u8]| Question::parse(&query_for(labels)).unwrap().name().map(|name| name.to_string());
        assert_eq!(name(b"\x01A\x04test").as_deref(), Some("a.test"));
        assert_eq!(name(b"\x06a.test"), None);
        assert_eq!(name(b"\x02a\0\x04test"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn a_reply_is_never_much_larger_than_its_question(name in prop::collection::vec(0..4_u8, 0..20), cut in 0..60_usize) {
            let packet = query_for(&name);
            if let Some(question) = Question::parse(&packet[..cut.min(packet.len())]) {
                prop_assert!(question.reply(&Reply::Address(Ipv4Addr::LOCALHOST)).len() <= packet.len() + 16);
            }
        }
    }
}
