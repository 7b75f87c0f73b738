//! Generated records and bytes. The tests of `millrace-wire` include this file too.

use std::io::Write;

use millrace_model::batch::{BatchBuilder, Limits};
use millrace_model::compression::{Codec, compress};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

pub const NO_LIMIT: usize = 1 << 26;

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
pub fn seeded(cases: u32) -> ProptestConfig {
    let mut config = ProptestConfig::with_cases(cases);
    config.failure_persistence = None;
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0x6d69_6c6c);
    }
    config
}

pub fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}

pub fn bytes(len_max: usize) -> impl Strategy<Value = Vec<u8>> + Clone {
    prop::collection::vec(any::<u8>(), 0..=len_max)
}

pub fn codec() -> impl Strategy<Value = Codec> {
    prop::sample::select(Codec::ALL.to_vec())
}

/// Gives an edited batch a true checksum, as a careless client would.
pub fn reseal(batch: &mut [u8]) {
    let crc = crc32c::crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
}

pub const LIMITS: Limits = Limits {
    record_bytes_max: 1000,
    decompressed_bytes_max: 1 << 16,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Plain {
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

pub fn records() -> impl Strategy<Value = Vec<Plain>> {
    let nullable = |len_max| prop::option::of(bytes(len_max));
    let name = "[a-z]{0,5}".prop_map(String::into_bytes);
    let headers = prop::collection::vec((name, nullable(9)), 0..3);
    let record = (any::<i64>(), nullable(9), nullable(200), headers).prop_map(
        |(timestamp, key, value, headers)| Plain {
            timestamp,
            key,
            value,
            headers,
        },
    );
    prop::collection::vec(record, 1..12)
}

pub fn build(records: &[Plain], codec: Codec) -> Vec<u8> {
    let mut builder = BatchBuilder::new();
    builder.set_producer(7, 3, i32::MAX);
    for record in records {
        let headers = record.headers.iter().map(|(n, v)| (&n[..], v.as_deref()));
        builder.push_with(
            record.timestamp,
            record.key.as_deref(),
            record.value.as_deref(),
            headers,
        );
    }
    builder.finish_compressed(codec)
}

pub fn compressed(codec: Codec, plain: &[u8]) -> Vec<u8> {
    written(|out| compress(codec, plain, out))
}

/// Text with runs, near and far repeats, and stretches that do not repeat.
pub fn mixed(bytes: usize) -> Vec<u8> {
    let mut out = Vec::new();
    for n in 0u64.. {
        match n % 50 {
            0 => out.extend([n as u8; 300]),
            1 => out.extend(
                (n..n + 60).flat_map(|m| m.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()),
            ),
            _ => write!(out, "record {} of many;", n * n % 977).unwrap(),
        }
        if out.len() >= bytes {
            break;
        }
    }
    out
}
