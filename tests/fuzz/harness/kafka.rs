//! Kafka requests: our check of their shape, then the codec crate on what passes. Also batches.

use bytes::Bytes;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Request as _};
use millrace_model::compression::Codec;
use millrace_wire::kafka::{APIS, Api, ELEMENT_BYTES, Field, Header, Kind, Request};

use super::input::join;
use super::{allocator, batch};

/// For an error's text and backtrace.
const SLACK_BYTES: usize = 64 << 10;

pub fn run(input: &[u8]) -> bool {
    match input.split_first() {
        Some((0, frame)) => read_request(frame).is_some(),
        Some((_, bytes)) => batch::run(bytes),
        None => false,
    }
}

fn read_request(frame: &[u8]) -> Option<()> {
    let Header { key, version, .. } = Header::decode(frame.first_chunk()?);
    let (_, api) = Api::find(key).filter(|(_, api)| api.has(version))?;
    let request = Request::parse(api, version, frame).ok()?;
    // The codec reserves whatever an array claims, so the shape check is all that bounds it.
    let reserved_bytes = request.body.len() + request.elements * ELEMENT_BYTES;
    decode(api, version, Bytes::copy_from_slice(request.body));
    assert!(allocator::take_largest() <= reserved_bytes + SLACK_BYTES);
    Some(())
}

fn decode(api: &Api, version: i16, mut body: Bytes) {
    macro_rules! try_each {
        ($($request:ident)+) => {{$(
            if api.key == $request::KEY {
                return drop($request::decode(&mut body, version));
            }
        )+}};
    }
    include!("../../../wire/tests/lists/kafka_requests.rs");
    panic!("add {} to that list", api.name);
}

/// Writes a request in which every string and array has one element.
struct Sample {
    version: i16,
    is_flexible: bool,
    frame: Vec<u8>,
}

impl Sample {
    fn of(api: &Api, version: i16) -> Vec<u8> {
        let mut sample = Self {
            version,
            is_flexible: api.is_flexible(version),
            frame: [0, 0, api.key, version, 0, 0, 0]
                .map(i16::to_be_bytes)
                .concat(),
        };
        sample.structure(&[]);
        sample.structure(api.fields);
        sample.frame
    }

    fn structure(&mut self, fields: &[Field]) {
        for field in fields {
            if field.is_in(self.version) {
                self.value(field.kind);
            }
        }
        self.frame.extend(self.is_flexible.then_some(0));
    }

    fn value(&mut self, kind: Kind) {
        self.frame.extend(match kind {
            Kind::Fixed(_) => &[][..],
            _ if self.is_flexible => &[2],
            Kind::String => &[0, 1],
            _ => &[0, 0, 0, 1],
        });
        match kind {
            Kind::Fixed(bytes) => self.frame.extend(vec![0; bytes]),
            Kind::String | Kind::Bytes => self.frame.push(b'a'),
            Kind::Values(kind) => self.value(*kind),
            Kind::Structs(fields) => self.structure(fields),
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (api, codec) in APIS.iter().zip(Codec::ALL.into_iter().cycle()) {
        seeds.extend((0..=api.version_max).map(|version| join(0, &[Sample::of(api, version)])));
        // Repeated, so that batches get a fair share of the mutations.
        seeds.push(join(1, &[batch::sample(codec)]));
    }
    seeds
}
