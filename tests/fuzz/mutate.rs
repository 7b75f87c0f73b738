//! Random edits to valid inputs, with no feedback from coverage.

use fastrand::Rng;

/// The edges of fixed-width numbers, and of varints of 32 and 64 bits.
const EDGES: [&[u8]; 7] = [
    &[0; 4],
    &[0xff; 4],
    &[0xff; 8],
    &[0x7f, 0xff, 0xff, 0xff],
    &[0xff, 0xff, 0xff, 0xff, 0x0f],
    &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1],
    &[0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1],
];

pub fn mutant(seeds: &[Vec<u8>], rng: &mut Rng) -> Vec<u8> {
    let mut input = rng.choice(seeds).unwrap().clone();
    for _ in 0..rng.usize(1..4) {
        if input.is_empty() {
            break;
        }
        let (at, edge) = (rng.usize(..input.len()), rng.choice(EDGES).unwrap());
        let end = input.len().min(at + rng.usize(1..16));
        match rng.u8(..9) {
            0 => input[at] ^= 1 << rng.u8(..8),
            1 => input[at] = rng.u8(..),
            2 => input[at] = rng.u8(..4),
            3 => (input[at..].iter_mut().zip(edge)).for_each(|(old, new)| *old = *new),
            4 | 5 => drop(input.splice(at..=at, edge.iter().copied())),
            6 => drop(input.drain(at..end)),
            7 => input.truncate(at),
            _ => {
                let other = rng.choice(seeds).unwrap();
                let piece = other.iter().skip(rng.usize(..other.len()));
                input.splice(at..at, piece.take(rng.usize(1..64)).copied());
            }
        }
    }
    input
}
