//! Work on a batch gives way often, whatever the batch is made of.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use millrace_model::batch::{Batch, BatchBuilder, BatchError, Record, RecordRules, Retained};
use millrace_model::compression::Codec;
use millrace_model::steps::Steps;

/// The result of `work`, and how many times it offered to give way.
fn count_steps<T>(work: impl AsyncFnOnce(&mut Steps) -> T) -> (T, usize) {
    let mut steps = Steps::new(|| true);
    let (mut work, mut pauses) = (pin!(work(&mut steps)), 0);
    loop {
        match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(done) => return (done, pauses),
            Poll::Pending => pauses += 1,
        }
    }
}

fn validate(bytes: &[u8]) -> (Result<(), BatchError>, usize) {
    let (batch, rules) = (Batch::parse(bytes).unwrap(), RecordRules::default());
    count_steps(async |steps| {
        batch
            .validate_records(batch.body(), usize::MAX, &rules, steps)
            .await
            .map(drop)
    })
}

#[test]
fn many_headers_are_checked_and_searched_in_steps() {
    let mut headers = vec![(&b""[..], None); 100_000];
    (headers[5], headers[90_000]) = ((&b"a"[..], Some(&b"1"[..])), (&b"a"[..], Some(&b"2"[..])));
    let mut builder = BatchBuilder::new();
    builder.push(0, None, None, &headers);
    let mut bytes = builder.finish();
    assert!(matches!(validate(&bytes), (Ok(()), 100..)));

    let batch = Batch::parse(&bytes).unwrap();
    let record = batch.records_in(batch.body()).next().unwrap().unwrap();
    let (found, steps) = count_steps(async |steps| {
        Vec::from_iter(record.headers.narrow(|name| name == b"a", steps).await)
    });
    assert_eq!(found, [headers[90_000]]);
    assert!(steps > 100);

    // The last value now claims a byte that is not there.
    *bytes.last_mut().unwrap() = 2;
    assert_eq!(validate(&bytes).0, Err(BatchError::Record { index: 0 }));
}

#[test]
fn a_long_header_name_is_checked_across_steps() {
    let mut name = "\u{20ac}".repeat(100_000).into_bytes();
    for expected in [Ok(()), Err(BatchError::HeaderName { index: 0 })] {
        let mut builder = BatchBuilder::new();
        builder.push(0, None, None, &[(&name, None)]);
        assert_eq!(validate(&builder.finish()).0, expected);
        name.pop();
    }
}

#[test]
fn large_records_are_rewritten_in_steps() {
    let (mut builder, value) = (BatchBuilder::new(), vec![1; 1 << 20]);
    (0..3).for_each(|_| builder.push(0, None, Some(&value), &[]));
    let bytes = builder.finish();
    let batch = Batch::parse(&bytes).unwrap();
    for codec in Codec::ALL {
        let keep = async |record: &Record<'_>, _: &mut Steps| record.offset != 1;
        let (kept, steps) =
            count_steps(async |steps| batch.retain_in(batch.body(), codec, keep, steps).await);
        let Ok(Retained::Some(kept)) = kept else {
            panic!("two records stay")
        };
        let kept = Batch::parse_exact(&kept).unwrap();
        kept.verify_checksum().unwrap();
        let records = kept.records(usize::MAX).unwrap();
        assert!(records.iter().map(|it| it.unwrap().offset).eq([0, 2]));
        assert!(steps >= 32, "{codec}: {steps}");
    }
}
