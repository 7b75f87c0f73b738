//! The codecs, checked against published bytes, round trips and bad input.

mod bad_input;
mod batches;
mod compression;
mod messages;
mod transcode;
mod vectors;

use millrace_wire::compression::Codec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const NO_LIMIT: usize = 1 << 26;

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
fn seeded(cases: u32) -> ProptestConfig {
    let mut config = ProptestConfig::with_cases(cases);
    config.failure_persistence = None;
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0x6d69_6c6c);
    }
    config
}

fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}

fn bytes(len_max: usize) -> impl Strategy<Value = Vec<u8>> + Clone {
    prop::collection::vec(any::<u8>(), 0..=len_max)
}

fn codec() -> impl Strategy<Value = Codec> {
    prop::sample::select(Codec::ALL.to_vec())
}

/// Gives an edited batch a true checksum, as a careless client would.
fn reseal(batch: &mut [u8]) {
    let crc = crc32c::crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
}
