//! JSON with payloads of megabytes in it, written in steps.

use millrace_broker::api::StoredSnapshot;
use millrace_model::steps::Steps;

const PIECE_BYTES: usize = 16 << 10;
/// What JSON makes of one byte at most, as in `\u0000`.
pub(super) const ESCAPED_BYTES_MAX: usize = 6;

/// Appends `text` as a JSON string. What is not UTF-8 is replaced.
pub(super) async fn put_string(out: &mut Vec<u8>, mut text: &[u8], steps: &mut Steps) {
    let mut quoted = Vec::new();
    out.push(b'"');
    while !text.is_empty() {
        // A piece ends between two characters.
        let starts_one = |at: &usize| text.get(*at).is_none_or(|byte| byte & 0xc0 != 0x80);
        let end = (PIECE_BYTES..PIECE_BYTES + 3)
            .find(starts_one)
            .unwrap_or(PIECE_BYTES + 3);
        let (piece, rest) = text.split_at(end.min(text.len()));
        quoted.clear();
        serde_json::to_writer(&mut quoted, &String::from_utf8_lossy(piece))
            .expect("a string can be written to memory");
        steps.extend(out, &quoted[1..quoted.len() - 1]).await;
        text = rest;
    }
    out.push(b'"');
}

pub(super) async fn put_snapshot(out: &mut Vec<u8>, snapshot: &StoredSnapshot, steps: &mut Steps) {
    steps
        .reserve(out, ESCAPED_BYTES_MAX * snapshot.payload.len() + 64)
        .await;
    out.extend_from_slice(br#"{"payload":"#);
    put_string(out, snapshot.payload.as_bytes(), steps).await;
    out.extend_from_slice(format!(r#","version":{}}}"#, snapshot.version).as_bytes());
}

#[cfg(test)]
mod tests {
    use millrace_model::steps::at_once;

    use super::*;

    #[test]
    fn a_string_in_pieces_is_the_same_as_in_one() {
        for shift in 0..12 {
            let text = [
                &b"x".repeat(shift)[..],
                &b"\0\"\xf0\x9f\x8c\x8a\xc3\xa9\x80\xe2\x82".repeat(5000),
            ]
            .concat();
            let mut out = Vec::new();
            at_once(async |steps| put_string(&mut out, &text, steps).await);
            assert!(out == serde_json::to_vec(&String::from_utf8_lossy(&text)).unwrap());
        }
    }
}
