//! How one input stands for several strings of bytes.

/// A mark between parts, unlike a length before each, lets a mutation change a part's size.
const MARK: [u8; 4] = *b"\xa5~|\x5a";
const PARTS_MAX: usize = 64;

pub fn split(mut input: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    let mut at = 0;
    // A plain loop, since this runs unoptimised on every input.
    while at < input.len() && parts.len() + 1 < PARTS_MAX {
        if input[at] == MARK[0] && input[at..].starts_with(&MARK) {
            parts.push(&input[..at]);
            (input, at) = (&input[at + MARK.len()..], 0);
        } else {
            at += 1;
        }
    }
    parts.push(input);
    parts
}

/// The first byte tells a harness what the parts are.
pub fn join(kind: u8, parts: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let parts = Vec::from_iter(parts.iter().map(AsRef::as_ref));
    [vec![kind], parts.join(&MARK[..])].concat()
}

pub fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}

/// Numbers as postcard encodes them.
pub fn varints(numbers: &[u64]) -> Vec<u8> {
    let mut out = Vec::new();
    for mut rest in numbers.iter().copied() {
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }
    out
}

/// Up to `count` strings after `lead` that `accept` takes. In postcard, small bytes make short
/// lists, early variants and ids that meet, so this finds valid values without naming their fields.
pub fn guess(
    lead: &[u8],
    count: usize,
    accept: impl FnMut(Vec<u8>) -> Option<Vec<u8>>,
) -> Vec<Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(crc32c::crc32c(lead).into());
    let mut byte = move || [0, 0, 0, 1, 1, 1, 1, 2, rng.u8(..8)][rng.usize(..9)];
    let guesses = (0..16 * count).map(|_| [lead, &[0; 96].map(|_| byte())].concat());
    guesses.filter_map(accept).take(count).collect()
}
