//! The codecs, checked against published bytes, round trips and bad input.

mod bad_input;
mod messages;
#[path = "../../../model/tests/records/samples.rs"]
mod samples;
mod transcode;
mod vectors;

fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}
