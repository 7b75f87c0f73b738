//! Bounded, sliced decompression.

use std::io::Write;

use lz4_flex::frame::{BlockMode, FrameEncoder, FrameInfo};
use millrace_model::compression::*;
use proptest::prelude::*;

use crate::samples::*;

#[test]
fn a_large_input_is_decoded_in_many_steps() {
    let plain = mixed(1 << 20);
    for codec in Codec::ALL {
        let mut stepper =
            Decompressor::exact(codec, compressed(codec, &plain), plain.len()).unwrap();
        let steps = (1..).find(|_| stepper.step(32 * 1024).unwrap()).unwrap();
        assert!(steps >= 30, "{codec}: {steps}");
        assert!(stepper.finish().unwrap() == plain, "{codec}");
    }
}

#[test]
fn a_large_input_is_compressed_in_many_steps_and_a_higher_level_gives_less() {
    let plain = mixed(1 << 20);
    for codec in Codec::ALL {
        let [low, high] = [(1, -5), (9, 19)].map(|(gzip, zstd)| {
            let mut compressor = Compressor::new(codec, Levels { gzip, zstd }, &plain);
            assert!((1..).find(|_| compressor.step()).unwrap() >= 8, "{codec}");
            let output = compressor.finish();
            assert!(
                decompress(codec, &output, NO_LIMIT).unwrap() == plain,
                "{codec}"
            );
            output.len()
        });
        let has_levels = matches!(codec, Codec::Gzip | Codec::Zstd);
        assert_eq!(high < low, has_levels, "{codec}: {low} and {high}");
    }
}

#[test]
fn input_that_decodes_to_nothing_still_pauses() {
    for codec in [Codec::Gzip, Codec::Zstd] {
        let input = compressed(codec, b"").repeat(500);
        let mut stepper = Decompressor::new(codec, input, 10).unwrap();
        assert!((1..).find(|_| stepper.step(100).unwrap()).unwrap() > 20);
    }
}

#[test]
fn the_forms_that_python_and_java_send_are_read() {
    let plain = mixed(200_000);
    let mut xerial = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
    assert_eq!(decompress(Codec::Snappy, &xerial, 0), Ok(Vec::new()));
    for block in plain
        .chunks(32 * 1024)
        .map(|chunk| compressed(Codec::Snappy, chunk))
    {
        xerial.extend((block.len() as u32).to_be_bytes());
        xerial.extend(block);
    }
    assert!(decompress(Codec::Snappy, &xerial, NO_LIMIT).unwrap() == plain);

    let info = FrameInfo::new()
        .block_mode(BlockMode::Linked)
        .content_checksum(true);
    let info = info.block_size(lz4_flex::frame::BlockSize::Max64KB);
    let mut linked =
        FrameEncoder::with_frame_info(info.content_size(Some(plain.len() as u64)), Vec::new());
    linked.write_all(&plain).unwrap();
    assert!(decompress(Codec::Lz4, &linked.finish().unwrap(), NO_LIMIT).unwrap() == plain);
}

#[test]
fn an_empty_payload_is_a_real_stream_under_every_codec() {
    assert_eq!(compressed(Codec::Snappy, b""), [0]);
    for codec in &Codec::ALL[1..] {
        let input = compressed(*codec, b"");
        assert!(!input.is_empty(), "{codec}");
        assert_eq!(decompress(*codec, &input, 0), Ok(Vec::new()));
    }
}

#[test]
fn a_zstd_window_beyond_the_bound_is_refused() {
    let with_window_log = |log: u8| [0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3, 9, 0, 0, b'x'];
    assert_eq!(
        decompress(Codec::Zstd, &with_window_log(23), 100).unwrap(),
        b"x"
    );
    assert!(decompress(Codec::Zstd, &with_window_log(24), 100).is_err());
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn only_the_declared_size_is_accepted(plain in bytes(500), codec in codec(), slice in 1usize..40) {
        let input = compressed(codec, &plain);
        let run = |input: &[u8], declared| {
            let mut stepper = Decompressor::exact(codec, input, declared)?;
            while !stepper.step(slice)? {}
            stepper.finish()
        };
        prop_assert_eq!(&run(&input, plain.len()).unwrap(), &plain);
        let (declared, actual) = (plain.len() + 1, plain.len());
        prop_assert_eq!(run(&input, declared), Err(DecompressError::WrongSize { declared, actual }));
        if let Some(bytes_max) = plain.len().checked_sub(1) {
            prop_assert_eq!(run(&input, bytes_max), Err(DecompressError::TooLarge { bytes_max }));
            prop_assert!(run(&input[..input.len() - 1], plain.len()).is_err());
        }
    }
}

#[test]
fn a_damaged_large_snappy_block_is_judged_as_the_library_judges_it() {
    let good = compressed(Codec::Snappy, &mixed(SLICE_BYTES + 1));
    for at in (0..good.len()).step_by(good.len() / 60) {
        let mut input = good.clone();
        input[at] ^= 1 << (at % 8);
        let theirs = snap::raw::Decoder::new().decompress_vec(&input).ok();
        assert!(
            decompress(Codec::Snappy, &input, NO_LIMIT).ok() == theirs,
            "{at}"
        );
    }
}

#[test]
fn every_form_of_lz4_frame_is_read_in_steps_and_damage_is_judged_as_the_library_judges_it() {
    use lz4_flex::frame::{BlockSize, FrameDecoder};
    use std::io::Read;

    let mut plain = mixed(400_000);
    plain.extend(vec![7; 400_000]);
    let mut rng = 1u64;
    plain.extend((0..300_000).map(|_| {
        rng = rng.wrapping_mul(6364136223846793005).wrapping_add(1);
        (rng >> 56) as u8
    }));
    for size in [
        BlockSize::Max64KB,
        BlockSize::Max256KB,
        BlockSize::Max1MB,
        BlockSize::Max4MB,
    ] {
        for (mode, is_checked) in [(BlockMode::Linked, true), (BlockMode::Independent, false)] {
            let info = FrameInfo::new()
                .block_size(size)
                .block_mode(mode)
                .block_checksums(is_checked)
                .content_checksum(is_checked);
            let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
            encoder.write_all(&plain).unwrap();
            let good = encoder.finish().unwrap();
            let mut stepper = Decompressor::exact(Codec::Lz4, &good, plain.len()).unwrap();
            assert!((1..).find(|_| stepper.step(32 << 10).unwrap()).unwrap() > 5);
            assert!(stepper.finish().unwrap() == plain);
            let bytes_max = plain.len() - 1;
            assert_eq!(
                decompress(Codec::Lz4, &good, bytes_max),
                Err(DecompressError::TooLarge { bytes_max })
            );
            for at in (4..good.len()).step_by(good.len() / 5) {
                let mut input = good.clone();
                input[at] ^= 1 << (at % 8);
                let mut theirs = Vec::new();
                let read = FrameDecoder::new(&input[..]).read_to_end(&mut theirs);
                assert!(
                    decompress(Codec::Lz4, &input, NO_LIMIT).ok() == read.ok().map(|_| theirs),
                    "{size:?} {at}"
                );
            }
        }
    }
}
