//! The work that the broker does for each record: `cargo bench -p millrace-wire`.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use millrace_model::batch::{Batch, Limits};
use millrace_wire::v2::transcode::{self, Options, ReplyWriter, Window};
use millrace_wire::v2::{Producer, cbv2};

const LIMIT_BYTES: usize = 4 << 20;
const OPTIONS: Options = Options {
    now_ms: 1,
    record_bytes_max: LIMIT_BYTES,
    batch_bytes_max: LIMIT_BYTES,
};
const LIMITS: Limits = Limits {
    record_bytes_max: LIMIT_BYTES,
    decompressed_bytes_max: LIMIT_BYTES,
};
const WINDOW: Window = Window {
    from_offset: 0,
    end_offset: None,
    records_max: u32::MAX,
    bytes_max: LIMIT_BYTES,
    decompressed_bytes_max: LIMIT_BYTES,
};

fn publish(count: u64, value_bytes: usize) -> Vec<u8> {
    let (mut payload, value) = (Vec::new(), vec![7; value_bytes]);
    let mut writer = cbv2::Writer::publish(&mut payload, "topic", 0, "all", false);
    let record = cbv2::Record {
        payload: &value,
        ..cbv2::Record::default()
    };
    (0..count).for_each(|_| writer.push(&record));
    payload
}

fn store(payload: &[u8]) -> Vec<u8> {
    let batch = cbv2::Batch::decode(payload).unwrap();
    let mut stored = transcode::store_batch(&batch, &OPTIONS).unwrap();
    stored.batches.swap_remove(0).bytes
}

fn hot_paths(criterion: &mut Criterion) {
    for (count, value_bytes) in [(1, 100), (1000, 100), (256, 1024)] {
        let payload = publish(count, value_bytes);
        let stored = store(&payload);
        let batch = || Batch::parse_exact(black_box(&stored)).unwrap();
        let mut group = criterion.benchmark_group(format!("{count} x {value_bytes} B"));
        group.throughput(Throughput::Elements(count));
        group.bench_function("Wire v2 publish", |bencher| {
            bencher.iter(|| store(black_box(&payload)))
        });
        group.bench_function("Kafka produce", |bencher| {
            bencher.iter(|| batch().validate(&LIMITS).unwrap())
        });
        group.bench_function("Wire v2 consume", |bencher| {
            let mut out = Vec::new();
            bencher.iter(|| {
                out.clear();
                let mut writer = ReplyWriter::new(&mut out, "topic", 0, WINDOW);
                writer.push(&batch(), Producer::default()).unwrap();
                writer.finish().count
            });
        });
    }
}

criterion_group!(benches, hot_paths);
criterion_main!(benches);
