//! The queries that the forwarder takes and the answers that it passes back.
//!
//! Both are hostile, and an answer is passed on as it came. So only the question and the A and
//! CNAME records are decoded, and no other record can make a lookup fail or take long.

use std::net::Ipv4Addr;

use hickory_proto::{
    op::{self, Edns, EdnsFlags, Header, Message, MessageType, Metadata, OpCode, ResponseCode},
    rr::{Name, RecordType, rdata::A},
    serialize::binary::{BinDecodable, BinDecoder, DecodeError},
};

const HEADER: usize = 12;
/// The most addresses, and the most aliases, that are read from an answer. The library follows
/// thousands of compression pointers for one name, so this also bounds the time.
const MAX_RECORDS: usize = 64;
pub(super) const MAX_DATAGRAM: u16 = 4096;

/// A name as rules spell it: in lower case, with no final dot.
fn rule_name(name: &Name) -> String {
    // A dot inside a label must not pass for the end of one.
    let printable = |byte: &u8| match byte {
        b'!'..=b'~' if *byte != b'.' => char::from(byte.to_ascii_lowercase()),
        _ => '?',
    };
    let labels = name.iter().map(|label| label.iter().map(printable).collect::<String>());
    labels.collect::<Vec<_>>().join(".")
}

/// Reads the start of a message that has exactly one question.
fn read_question(decoder: &mut BinDecoder<'_>) -> Option<(Header, op::Query)> {
    let header = Header::read(decoder).ok().filter(|header| header.counts.queries == 1)?;
    let question = op::Query::read(decoder).ok()?;
    // A first name has no use for a compression pointer, which would change its length.
    let labels: usize = question.name.iter().map(|label| label.len() + 1).sum();
    (decoder.index() == HEADER + labels + 5).then_some((header, question))
}

/// A resource record whose owner name and data have not been decoded.
struct RawRecord<'a> {
    kind: RecordType,
    class: u16,
    ttl: u32,
    length: u16,
    data: BinDecoder<'a>,
}

fn read_record<'a>(decoder: &mut BinDecoder<'a>) -> Result<RawRecord<'a>, DecodeError> {
    while let length @ 1.. = decoder.read_u8()?.unverified() {
        let is_pointer = length >= 0xc0;
        decoder.read_slice(if is_pointer { 1 } else { length.into() })?;
        if is_pointer {
            break;
        }
    }
    let (kind, class, ttl) = (RecordType::read(decoder)?, u16::read(decoder)?, u32::read(decoder)?);
    let (length, data) = (u16::read(decoder)?, decoder.clone(decoder.index() as u16));
    decoder.read_slice(length.into())?;
    Ok(RawRecord { kind, class, ttl, length, data })
}

fn encode(message: &Message) -> Vec<u8> {
    message.to_vec().expect("a question that was decoded can be encoded")
}

/// A sandbox's DNS query.
#[derive(Debug)]
pub(super) struct Query {
    pub(super) name: String,
    metadata: Metadata,
    question: op::Query,
    /// The header and question as they were sent.
    received: Vec<u8>,
    /// Only the datagram size and the DNSSEC flag are kept.
    edns: Option<Edns>,
}

impl Query {
    pub(super) fn parse(message: &[u8]) -> Option<Self> {
        let decoder = &mut BinDecoder::new(message);
        let (Header { metadata, .. }, question) = read_question(decoder)?;
        if (metadata.message_type, metadata.op_code) != (MessageType::Query, OpCode::Query) {
            return None;
        }
        let received = message[..decoder.index()].to_vec();
        let edns = read_record(decoder).ok().filter(|it| it.kind == RecordType::OPT).map(|opt| {
            let mut edns = Edns::new();
            edns.set_max_payload(opt.class.clamp(512, MAX_DATAGRAM));
            edns.set_dnssec_ok(EdnsFlags::from(opt.ttl as u16).dnssec_ok);
            edns
        });
        Some(Self { name: rule_name(&question.name), metadata, question, received, edns })
    }

    /// A query of our own for a name's addresses.
    pub(super) fn for_addresses(name: &str) -> Option<Self> {
        let mut message = Message::new(0, MessageType::Query, OpCode::Query);
        message.metadata.recursion_desired = true;
        let name = Name::from_labels(name.split('.').map(str::as_bytes)).ok()?;
        message.add_query(op::Query::query(name, RecordType::A));
        message.edns.insert(Edns::new()).set_max_payload(MAX_DATAGRAM);
        Self::parse(&encode(&message))
    }

    /// Whether it only goes with a query for the name's IPv4 addresses.
    pub(super) fn is_companion(&self) -> bool {
        matches!(self.question.query_type, RecordType::AAAA | RecordType::HTTPS)
    }

    /// The same question in a new message, so that nothing else of the sandbox's is passed on.
    pub(super) fn for_upstream(&self, id: u16) -> Vec<u8> {
        let mut message = Message::new(id, MessageType::Query, OpCode::Query);
        message.metadata.recursion_desired = self.metadata.recursion_desired;
        message.metadata.authentic_data = self.metadata.authentic_data;
        message.metadata.checking_disabled = self.metadata.checking_disabled;
        message.add_query(self.question.clone()).edns.clone_from(&self.edns);
        message.queries[0].name = self.question.name.to_lowercase();
        encode(&message)
    }

    /// Turns the response to [`Query::for_upstream`] into one for the sandbox. Any other message
    /// gives `None`.
    pub(super) fn accept(&self, id: u16, message: &[u8]) -> Option<Answer> {
        let decoder = &mut BinDecoder::new(message);
        let (header, question) = read_question(decoder)?;
        if (header.id, header.message_type) != (id, MessageType::Response)
            || question != self.question
        {
            return None;
        }
        let mut message = message.to_vec();
        message[..2].copy_from_slice(&self.received[..2]);
        message[HEADER..self.received.len()].copy_from_slice(&self.received[HEADER..]);
        let (mut addresses, mut aliases) = (Vec::new(), Vec::new());
        // A truncated answer has fewer records than it counts.
        for mut record in (0..header.counts.answers).map_while(|_| read_record(decoder).ok()) {
            match record.kind {
                RecordType::A if record.length == 4 && addresses.len() < MAX_RECORDS => {
                    addresses.extend(A::read(&mut record.data).map(|address| address.0));
                }
                RecordType::CNAME if aliases.len() < MAX_RECORDS => {
                    let Ok(alias) = Name::read(&mut record.data) else { break };
                    aliases.push(rule_name(&alias));
                }
                _ => {}
            }
        }
        let is_refusal =
            matches!(header.response_code, ResponseCode::ServFail | ResponseCode::Refused);
        Some(Answer { message, is_refusal, addresses, aliases })
    }

    pub(super) fn fail(&self, code: ResponseCode) -> Vec<u8> {
        let mut message = Message::error_msg(self.metadata.id, OpCode::Query, code);
        message.metadata.recursion_available = true;
        message.metadata.recursion_desired = self.metadata.recursion_desired;
        encode(message.add_query(self.question.clone()))
    }
}

#[derive(Debug)]
pub(super) struct Answer {
    pub(super) message: Vec<u8>,
    /// Whether another server might do better.
    pub(super) is_refusal: bool,
    pub(super) addresses: Vec<Ipv4Addr>,
    pub(super) aliases: Vec<String>,
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    const MAX_NAME: usize = 255;
    const TYPE_A: u16 = 1;
    const TYPE_CNAME: u16 = 5;
    const TYPE_OPT: u16 = 41;
    const DNSSEC_OK: u16 = 0x8000;

    fn words(words: &[u16]) -> impl Iterator<Item = u8> {
        words.iter().flat_map(|word| word.to_be_bytes())
    }

    fn query(labels: &[impl AsRef<str>]) -> Vec<u8> {
        let mut message: Vec<u8> = words(&[7, 0x0100, 1, 0, 0, 0]).collect();
        for label in labels {
            message.push(label.as_ref().len() as u8);
            message.extend(label.as_ref().bytes());
        }
        message.extend([0, 0, 1, 0, 1]);
        message
    }

    fn response(query: &Query, count: u8, records: &[u8]) -> Vec<u8> {
        let mut message = query.for_upstream(9);
        (message[2], message[7]) = (0x81, count);
        [&message, records].concat()
    }

    #[test]
    fn a_dot_inside_a_label_does_not_make_another_name() {
        assert_eq!(Query::parse(&query(&["a.example", "com"])).unwrap().name, "a?example.com");
    }

    #[test]
    fn a_loop_of_pointers_is_no_name() {
        let parsed = Query::parse(&query(&["a"])).unwrap();
        let alias = Vec::from_iter(words(&[0xc00c, TYPE_CNAME, 1, 0, 60, 4, 0xc021, 0xc01f]));
        assert!(parsed.accept(9, &response(&parsed, 1, &alias)).unwrap().aliases.is_empty());
    }

    #[test]
    fn any_type_and_class_go_upstream_with_edns_but_not_its_options() {
        for number in (0..300).chain([0x8001, 0xff00, u16::MAX]) {
            let message = |opt: &[u16]| -> Vec<u8> {
                let start = words(&[7, 0x0130, 1, 0, 0, 1]).chain(*b"\x01a\0");
                start.chain(words(&[number, number])).chain([0]).chain(words(opt)).collect()
            };
            let parsed = Query::parse(&message(&[TYPE_OPT, 9000, 0, 0xffff, 4, 10, 0])).unwrap();
            assert_eq!(parsed.for_upstream(7), message(&[TYPE_OPT, 4096, 0, DNSSEC_OK, 0]));
        }
    }

    #[test]
    fn fuzzed_queries_go_upstream_as_the_name_that_was_judged() {
        let mut extended = query(&["Example", "com"]);
        extended.extend([0].into_iter().chain(words(&[TYPE_OPT, 1232, 0, DNSSEC_OK, 0])));
        cubelet_fuzz::fuzz(&[query(&["a"]), extended], |message| {
            let Some(parsed) = Query::parse(message) else { return false };
            let passed_on = parsed.for_upstream(9);
            assert!(passed_on.len() <= HEADER + MAX_NAME + 4 + 11);
            assert_eq!(Query::parse(&passed_on).unwrap().name, parsed.name);
            let failure = parsed.fail(ResponseCode::ServFail);
            parsed.accept(parsed.metadata.id, &failure).unwrap().is_refusal
        });
    }

    fn alias_and_address() -> Vec<u8> {
        let alias = [0xc00c, TYPE_CNAME, 1, 0, 60, 4, 0x0162, 0xc00c];
        words(&alias).chain(words(&[0xc00c, TYPE_A, 1, 0, 60, 4, 0xc000, 0x0201])).collect()
    }

    #[test]
    fn fuzzed_answers_yield_names_and_addresses_within_bounds() {
        let parsed = Query::parse(&query(&["a"])).unwrap();
        cubelet_fuzz::fuzz(&[response(&parsed, 2, &alias_and_address())], |message| {
            let Some(answer) = parsed.accept(9, message) else { return false };
            assert!(answer.aliases.iter().all(|name| name.is_ascii() && name.len() < MAX_NAME));
            assert!(answer.addresses.len() <= MAX_RECORDS && answer.message.len() == message.len());
            !answer.addresses.is_empty()
        });
    }

    #[test]
    fn answers_scale_linearly_and_their_addresses_are_cut_at_the_limit() {
        let parsed = Query::parse(&query(&["a"])).unwrap();
        let answer = |pairs| response(&parsed, 2 * pairs as u8, &alias_and_address().repeat(pairs));
        cubelet_fuzz::assert_linear(12, answer, |message| parsed.accept(9, message).is_some());
        let cut = parsed.accept(9, &answer(65)).unwrap();
        assert_eq!((cut.addresses.len(), cut.aliases.len()), (64, 64));
    }

    proptest! {
        #![proptest_config(cubelet_fuzz::seeded())]

        #[test]
        fn nothing_but_the_question_goes_upstream(
            labels in vec("[a-zA-Z0-9-]{1,40}", 1..5),
            smuggled in vec(1..=255u8, 0..40),
        ) {
            let parsed = Query::parse(&[query(&labels), smuggled].concat()).unwrap();
            let lowered: Vec<_> = labels.iter().map(|label| label.to_lowercase()).collect();
            prop_assert_eq!(&parsed.name, &lowered.join("."));
            prop_assert_eq!(parsed.for_upstream(7), query(&lowered));
        }

        #[test]
        fn an_answer_yields_its_addresses(addresses in vec(any::<Ipv4Addr>(), 0..20)) {
            let asked = query(&["Example", "com"]);
            let parsed = Query::parse(&asked).unwrap();
            let record = |one: &Ipv4Addr| words(&[0xc00c, TYPE_A, 1, 0, 60, 4]).chain(one.octets());
            let records: Vec<u8> = addresses.iter().flat_map(record).collect();
            let message = response(&parsed, addresses.len() as u8, &records);
            prop_assert!(parsed.accept(8, &message).is_none());
            let answer = parsed.accept(9, &message).unwrap();
            prop_assert_eq!(answer.addresses, addresses);
            prop_assert_eq!(&answer.message[HEADER..asked.len()], &asked[HEADER..]);
        }

        #[test]
        fn damaged_messages_never_cause_a_panic(
            noise in vec(prop_oneof![0..6u8, Just(0xc0), any::<u8>()], 0..80),
            count: u8,
        ) {
            let parsed = Query::parse(&query(&["a"])).unwrap();
            let answer = parsed.accept(9, &response(&parsed, count, &noise)).unwrap();
            prop_assert!(answer.addresses.len() <= count.into());
            if let Some(odd) = Query::parse(&[&query(&["a"])[..HEADER], &noise].concat()) {
                prop_assert_eq!(Query::parse(&odd.for_upstream(1)).unwrap().name, odd.name);
            }
        }
    }
}
