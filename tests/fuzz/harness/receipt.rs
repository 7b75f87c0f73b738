//! What the broker hands out and takes back: receipts, handles and cursors.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use millrace_model::Offset;
use millrace_model::find::FindCursor;
use millrace_model::receipt::{LeaseId, Receipt};
use millrace_model::timer::{HalfHandle, TimerHandle};
use millrace_wire::v2::extension::ResetTarget;

use super::input::{join, written};

pub fn run(input: &[u8]) -> bool {
    let Some((kind, input)) = input.split_first() else {
        return false;
    };
    let text = String::from_utf8_lossy(input);
    match kind % 4 {
        0 => read_text(&text),
        1 => read_text(&format!("{text}:{:08x}", crc32c::crc32c(text.as_bytes()))),
        2 => {
            let sealed = [input, &crc32c::crc32c(input).to_be_bytes()].concat();
            read_text(&BASE64_URL_SAFE_NO_PAD.encode(sealed))
        }
        _ => Receipt::decode_all(input).is_ok_and(|all| {
            assert_eq!(
                written(|out| all.iter().for_each(|it| it.encode(out))),
                input
            );
            for receipt in all {
                let count = receipt.offsets().map(|offsets| offsets.end - offsets.start);
                assert!(count.is_none_or(|count| count == u64::from(receipt.count)));
            }
            true
        }),
    }
}

fn read_text(text: &str) -> bool {
    reads::<Receipt>(text)
        | reads::<TimerHandle>(text)
        | reads::<HalfHandle>(text)
        | reads::<FindCursor>(text)
        | reads::<ResetTarget>(text)
}

fn reads<T: FromStr + Display + Debug + PartialEq>(text: &str) -> bool {
    text.parse::<T>().is_ok_and(|value| {
        assert_eq!(value.to_string().parse().ok(), Some(value));
        true
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    let receipt = LeaseId {
        first: Offset(7),
        count: 3,
        ..LeaseId::default()
    }
    .receipt();
    let fields = written(|out| receipt.encode(out));
    let (partition, id) = (1, 77);
    let timer = TimerHandle {
        topic: "t".into(),
        partition,
        due_ms: 5,
        id,
    };
    let half = HalfHandle {
        topic: "t".into(),
        partition,
        id,
    };
    let mut seeds = vec![
        join(0, &[receipt.to_string()]),
        join(0, &[FindCursor::default().to_string()]),
        join(0, &[ResetTarget::Latest.to_string()]),
        join(2, &[[&[1], &fields[..]].concat()]),
        join(3, &[fields.repeat(2)]),
    ];
    for handle in [timer.to_string(), half.to_string()] {
        seeds.push(join(0, &[&handle]));
        seeds.push(join(1, &[handle.rsplit_once(':').unwrap().0]));
    }
    seeds
}
